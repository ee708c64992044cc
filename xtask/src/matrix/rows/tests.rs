use super::*;

/// Never change this text: files like it exist.
const VERSION_1: &str = r#"version = 1
[[row]]
name = "cx7"
launcher = ["ssh", "node1"]
device = "mlx5_0"
port = 2
addresses = ["192.0.2.1"]
library_path = "/opt/rdma/lib"
program_path = "/opt/rdma/bin"
directory = "/scratch"
env = { A = "1", B = "1" }
capabilities = ["ip-address", "stock-programs"]
topics = ["stock"]
timeout = 30
jobs = 1

[row.peer]
launcher = ["ssh", "node2"]
port = 1
env = { B = "2" }

[[row]]
name = "other"
like = "cx7"
without = ["ip-address"]
direct = true
simulate = "mlx5"
"#;

#[test]
fn version_1_still_reads() {
    let [row, other] = &parse(VERSION_1.as_bytes()).unwrap()[..] else { panic!("two rows") };
    let words = |words: &[&str]| words.iter().map(ToString::to_string).collect::<Vec<_>>();
    let env = |b: &str| [("A".into(), "1".into()), ("B".into(), b.into())].into();
    let first = Host {
        launcher: words(&["ssh", "node1"]),
        device: Some("mlx5_0".into()),
        port: NonZeroU8::new(2),
        addresses: vec![[192, 0, 2, 1].into()],
        library_path: Some("/opt/rdma/lib".into()),
        program_path: Some("/opt/rdma/bin".into()),
        directory: Some("/scratch".into()),
        env: env("1"),
    };
    let second = Host {
        launcher: words(&["ssh", "node2"]),
        port: NonZeroU8::new(1),
        addresses: vec![],
        env: env("2"),
        ..first.clone()
    };
    assert_eq!((row.first_host(), row.second_host(&first)), (first, Some(second)));
    assert_eq!((&*row.name, &row.topics), ("cx7", &words(&["stock"])));
    assert_eq!((row.timeout, row.jobs), (NonZeroU32::new(30), NonZeroU8::new(1)));
    assert_eq!(row.capabilities, [Capability::IpAddress, Capability::StockPrograms].into());
    assert_eq!(other.capabilities, [Capability::StockPrograms].into());
    assert_eq!((other.direct, other.simulate.as_deref()), (true, Some("mlx5")));
    assert_eq!((other.first_host(), &other.peer), (Host::default(), &None));
}

#[test]
fn the_capabilities_of_version_1_keep_their_names() {
    let names: Vec<_> = "sim guest memcheck direct hbl-standin hbl-model stock-programs \
        ip-address rdma-core-65 mlx5 efa hbl rxe infiniband roce iwarp rc uc ud \
        reliable rdma srq atomics extended-cq extended-qp timestamps \
        parent-domains thread-domains on-demand-paging counters dma-buf"
        .split(' ')
        .collect();
    let text = format!("version = 1\n[[row]]\nname = \"all\"\ncapabilities = {names:?}");
    assert_eq!(parse(text.as_bytes()).unwrap()[0].capabilities.len(), names.len());
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(parse(&bytes), parse(VERSION_1.as_bytes()));
    }
}

#[test]
fn utf_16_may_end_in_a_stray_byte_but_not_have_half_a_pair() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let whole = utf16(&format!("\u{feff}{VERSION_1}# \u{fffd} \u{1f980}"));
    assert_eq!(parse(&[&whole[..], b"\n"].concat()), parse(VERSION_1.as_bytes()));
    let (line, error) =
        parse(&[utf16("\u{feff}version = 1\n#"), vec![0, 0xd8]].concat()).unwrap_err();
    assert_eq!((line, &*error), (2, "this is not UTF-16LE: save the file as UTF-8"));
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (right, wrong, line, words) in [
        ("version = 1", "version = 2\ncolour = 1", 1, "reads version 1, not 2"),
        ("version = 1", "", 1, "`version = 1`"),
        ("device =", "devise =", 5, "unknown field `devise`"),
        ("\"mlx5_0\"", "mlx5_0", 5, "quoted"),
        ("port = 2", "port = 0", 6, "nonzero"),
        ("192.0.2.1", "node1", 7, "IP address"),
        ("\"stock-programs\"", "\"stock\"", 12, "unknown variant `stock`"),
        ("port = 1", "prot = 1", 19, "unknown field `prot`"),
        ("\"ssh\", \"node1\"", "\"ssh node1\"", 4, "one word"),
        ("launcher = [\"ssh\", \"node2\"]", "", 17, "needs a `launcher`"),
        ("/scratch", "~/scratch", 10, "absolute"),
        ("{ A =", "{ \"A;\" =", 11, "variable"),
        ("port = 1", "directory = \"tmp\"", 19, "`peer.directory`"),
        ("port = 1", "port =\u{a0}1", 19, "U+00A0"),
        ("jobs = 1", "guest = \"rxe\"", 15, "cannot go with"),
        ("\"other\"", "\"cx7\"", 23, "same name"),
        ("like = \"cx7\"", "like = \"cx8\"", 24, "no earlier row"),
        ("name = \"other\"", "", 22, "missing field `name`"),
    ] {
        for newline in ["\n", "\r\n"] {
            let text = VERSION_1.replace(right, wrong).replace('\n', newline);
            let (at, error) = parse(text.as_bytes()).unwrap_err();
            assert!(at == line && error.contains(words), "{wrong:?} gave {at}: {error}");
        }
    }
    assert_eq!(parse(b"version = 1\n# caf\xe9").unwrap_err().0, 2);
    assert!(parse(b"version = 1\n").unwrap_err().1.contains("no [[row]]"));
}

#[test]
fn the_shipped_files_read() {
    for file in ["tests/matrix.toml", "tests/hosts.example.toml"] {
        load(&crate::shell::root().join(file)).unwrap();
    }
}
