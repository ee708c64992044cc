//! Objects that a command creates, and what they keep alive.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use verbs_core::provider::{ContextExt, Handle, keep_cq, lock, sole_owner};
use verbs_core::{CompletionQueue, Context, ProtectionDomain, Result};

use super::command::{self, Command};
use super::{CommandError, Field, Uar, Umem};
use crate::sys;

/// What a command names by number, and what must therefore outlive its [`Object`].
#[derive(Default)]
#[must_use]
pub struct Uses {
    held: Vec<Box<dyn Send + Sync>>,
    /// The context of each that has one, with what to call it.
    contexts: Vec<(Context, &'static str)>,
}

impl Uses {
    /// Nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a protection domain.
    pub fn pd(self, pd: &(impl ProtectionDomain + ?Sized)) -> Self {
        let pd = pd.as_pd();
        self.within(pd.context(), "protection domain").owner(pd.clone())
    }

    /// Adds a CQ that verbs made. Its [ring](crate::Mlx5Cq::ring) has its number.
    pub fn cq(self, cq: &(impl CompletionQueue + ?Sized)) -> Self {
        let cq = cq.as_cq();
        self.within(cq.context(), "CQ").owner(keep_cq(cq))
    }

    /// Adds memory.
    pub fn umem(self, umem: &Umem) -> Self {
        self.within(umem.context(), "UMEM").owner(umem.clone())
    }

    /// Adds a page of doorbell registers.
    pub fn uar(self, uar: &Uar) -> Self {
        self.within(uar.context(), "UAR").owner(uar.clone())
    }

    /// Adds another object.
    pub fn object(self, object: &Object) -> Self {
        self.within(object.context(), "DEVX object").owner(object.clone())
    }

    /// Adds any value, such as a clone of a [`Region`](verbs_core::Region) that the object's requests
    /// name, or an `Arc` of an SRQ. It is dropped once the object is destroyed.
    pub fn owner(mut self, owner: impl Send + Sync + 'static) -> Self {
        self.held.push(Box::new(owner));
        self
    }

    fn within(mut self, context: &Context, what: &'static str) -> Self {
        self.contexts.push((context.clone(), what));
        self
    }

    /// The values to hold, if all are of `context`. A number means nothing in another.
    fn checked(self, context: &Context) -> Result<Vec<Box<dyn Send + Sync>>> {
        self.contexts.iter().try_for_each(|(other, what)| context.require_same(other, what))?;
        Ok(self.held)
    }
}

impl fmt::Debug for Uses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uses").field("count", &self.held.len()).finish_non_exhaustive()
    }
}

/// An object of the firmware's, such as a queue, that a command has created. Clones share the one
/// object, and the last of them destroys it.
///
/// It is destroyed before everything that it [`Uses`]. If that fails, all of it is leaked.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::mlx5::devx::{Field, Object, Uses};
///
/// # let Rig { ctx, .. } = rig("mlx5:devx=on");
/// const ALLOC_PD: u64 = 0x800;
/// let (mut input, mut output) = ([0; 16], [0; 16]);
/// Field::OPCODE.set(&mut input, ALLOC_PD);
/// // SAFETY: the command names nothing.
/// let domain = unsafe { Object::create(&ctx, &input, &mut output, Uses::new()) }?;
/// println!("its number is {}", Field::new(0x48, 24).get(&output));
/// domain.close()?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_devx_obj")]
#[derive(Clone)]
pub struct Object(Arc<Handle<sys::mlx5dv_devx_obj, Parents>>);

struct Parents {
    held: Mutex<Vec<Box<dyn Send + Sync>>>,
    /// That of the command that created it.
    opcode: u64,
    context: Context,
}

impl Object {
    /// Sends a command that creates an object, and leaves the answer, with the object's number, in
    /// `output`. The kernel works out the command that destroys it.
    ///
    /// # Safety
    /// - Everything that the command names is in `uses`, or outlives the object in another way.
    /// - The object makes the device touch only memory that is yours to give, for as long as it lives.
    /// - It disturbs no queue that libmlx5 or a `Worker` drives. So it completes only to a CQ that is a
    ///   DEVX object, or whose [ring](crate::Mlx5Cq::ring) you have taken.
    ///
    /// # Errors
    /// See [`CommandError`]. It is `WrongDomain` if something in `uses` belongs to another context.
    #[doc(alias = "mlx5dv_devx_obj_create")]
    pub unsafe fn create(
        context: &Context,
        input: &[u8],
        output: &mut [u8],
        uses: Uses,
    ) -> Result<Self, CommandError> {
        let functions = sys::functions_for(context.device())?;
        let (verb, create) = functions.mlx5dv_devx_obj_create.named()?;
        let destroy = functions.mlx5dv_devx_obj_destroy.named()?;
        let held = Mutex::new(uses.checked(context)?);
        let raw = Command { context, input, output }.run(verb, |input, output| {
            // SAFETY: the context is live and is libmlx5's. The rest is the caller's promise.
            context.pointer(verb, || unsafe {
                command::call(create, context.as_raw().cast(), input, output)
            })
        })?;
        let parents = Parents { held, opcode: Field::OPCODE.get(input), context: context.clone() };
        // SAFETY: the object is new, and this is its library's destructor.
        Ok(Self(Arc::new(unsafe { context.own(raw, destroy, parents) })))
    }

    /// Keeps more alive until the object is destroyed. Call it before a [`modify`](Self::modify) that
    /// names something new. Objects that hold each other are never destroyed.
    ///
    /// # Errors
    /// `WrongDomain` if something in `uses` belongs to another context.
    pub fn hold(&self, uses: Uses) -> Result<()> {
        let more = uses.checked(self.context())?;
        lock(&self.0.parents().held).extend(more);
        Ok(())
    }

    /// Sends a command that changes the object.
    ///
    /// # Safety
    /// As for [`create`](Self::create), with what the object [holds](Self::hold) by now.
    ///
    /// # Errors
    /// See [`CommandError`].
    #[doc(alias = "mlx5dv_devx_obj_modify")]
    pub unsafe fn modify(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        let function = sys::functions()?.mlx5dv_devx_obj_modify.named()?;
        // SAFETY: the object is live. The rest is the caller's promise.
        unsafe { Command { context: self.context(), input, output }.send(function, self.0.raw()) }
    }

    /// Sends a query about the object.
    ///
    /// # Safety
    /// If the query has the device write its result to memory, as that of flow counters can, that
    /// memory is yours to give.
    ///
    /// # Errors
    /// See [`CommandError`].
    #[doc(alias = "mlx5dv_devx_obj_query")]
    pub unsafe fn query(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        let function = sys::functions()?.mlx5dv_devx_obj_query.named()?;
        // SAFETY: the object is live. The rest is the caller's promise.
        unsafe { Command { context: self.context(), input, output }.send(function, self.0.raw()) }
    }

    /// The device that the object is on.
    pub fn context(&self) -> &Context {
        &self.0.parents().context
    }

    /// The `struct mlx5dv_devx_obj *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Destroys the object now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or an object that uses it is alive; the last of them then destroys it. After
    /// any other error, all that it uses is leaked.
    #[doc(alias = "mlx5dv_devx_obj_destroy")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "DEVX object")?.close()
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Object")
            .field("device", &self.context().name())
            .field("opcode", &format_args!("{:#x}", self.0.parents().opcode))
            .finish_non_exhaustive()
    }
}
