//! Indirect keys. They are created free and empty, and a [UMR](crate::devices::mlx5::umr) fills them.

use super::command::{Answer, Command, check};
use super::objects::{Kind, Made};
use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::nic::Core;
use crate::nic::indirect::{INDIRECT_KEY, IndirectKey, TAG_BITS};

pub(super) const KIND: Kind = Kind {
    listed_as: INDIRECT_KEY,
    opcode: MLX5_CMD_OP_CREATE_MKEY,
    create,
    modify: &[],
    query: &[],
};

fn create(_: &mut Mlx5, core: &mut Core, command: &mut Command) -> Answer<Made> {
    command.needs(create_mkey_in::BYTES, create_mkey_out::BYTES)?;
    let context = create_mkey_in::memory_key_mkey_entry.of(&command.input);
    let slots = mkc::translations_octword_size.get(context);
    // Not modelled: keys of pages or of one QP, a table from the start, signatures, remote invalidation.
    let is_modelled = [
        (mkc::access_mode_4_2, 0),
        (mkc::access_mode_1_0, MLX5_MKC_ACCESS_MODE_KLMS),
        (mkc::free, 1),
        (mkc::umr_en, 1),
        (mkc::qpn, 0xff_ffff),
        (mkc::bsf_en, 0),
        (mkc::en_rinval, 0),
    ]
    .iter()
    .all(|(field, value)| field.get(context) == *value);
    check(is_modelled && slots.is_multiple_of(4), MLX5_CMD_STAT_BAD_PARAM_ERR)?;
    let pd = command.names(core, ObjectKind::ProtectionDomain, mkc::pd.get(context))?;
    let (tag, start) = (mkc::mkey_7_0.get(context) as u8, mkc::start_addr.get64(context));

    let handle = command.add(core, INDIRECT_KEY, core.spec.max_mr, &[pd])?;
    let key = IndirectKey { pd, tag, slots, start, is_free: true, ..IndirectKey::default() };
    let index = core.regions.add_indirect(key);
    if let Some(object) = core.objects.find(handle) {
        object.number = index << TAG_BITS;
    }
    create_mkey_out::mkey_index.set(&mut command.output, index);
    Ok(Made { handle, number: index })
}
