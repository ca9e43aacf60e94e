use aya_obj::btf::BtfKind;
use proptest::prelude::*;

use super::*;

const STRINGS: &[u8] = b"\0outer\0inner\0a\0b\0bits\0";
const OUTER: u32 = 1;
const INNER: u32 = 7;
const A: u32 = 13;
const B: u32 = 15;
const BITS: u32 = 17;

/// Encodes a BTF blob with these types and `STRINGS`.
fn encode(types: &[&[u32]]) -> Vec<u8> {
    let types = types.concat();
    let (type_bytes, string_bytes) = (u32::try_from(types.len() * 4).unwrap(), u32::try_from(STRINGS.len()).unwrap());
    let header = [0x0001_eb9f, 24, 0, type_bytes, type_bytes, string_bytes];
    header.into_iter().chain(types).flat_map(u32::to_le_bytes).chain(STRINGS.iter().copied()).collect()
}

/// BTF with a duplicate structure name, a qualifier, a bit field and a self-containing anonymous union.
fn sample() -> Vec<u8> {
    encode(&[
        // 1: an integer
        &[0, 1 << 24, 4, 32],
        // 2: a namesake of `outer`, with no members
        &[OUTER, STRUCT << 24, 0],
        // 3: struct inner { a; b; }
        &[INNER, STRUCT << 24 | 2, 8, A, 1, 0, B, 1, 32],
        // 4: const struct inner
        &[0, 10 << 24, 3],
        // 5: union { b; and itself }
        &[0, UNION << 24 | 2, 4, B, 1, 0, 0, 5, 0],
        // 6: struct outer { bits: 3; const struct inner inner; union { … }; }
        &[OUTER, 1 << 31 | STRUCT << 24 | 3, 20, BITS, 1, 3 << 24, INNER, 4, 64, 0, 5, 128],
    ])
}

#[test]
fn members_are_found_through_qualifiers_and_unnamed_unions() {
    let bytes = sample();
    let btf = Btf::parse(&bytes).unwrap();
    for (structure, path, offset) in [
        ("inner", "b", Some(4)),
        ("outer", "inner.b", Some(12)),
        ("outer", "b", Some(16)),
        ("outer", "bits", None),
        ("outer", "a", None),
        ("outer", "b.a", None),
        ("out", "b", None),
    ] {
        assert_eq!(btf.offset(structure, path), offset, "{structure}.{path}");
    }
}

#[test]
fn an_outline_gives_aya_the_same_ids() {
    let types: [&[u32]; 4] = [
        &[A, STRUCT << 24 | 1, 4, B, 0, 0],
        &[A, TYPEDEF << 24, 1],
        &[B, FUNCTION << 24, 0],
        &[BITS, TYPEDEF << 24, 1],
    ];
    let outline = Btf::parse(&encode(&types)).unwrap().outline(&["a".into(), "b".into(), "absent".into()]);
    let parsed = aya::Btf::parse(&outline, aya::Endianness::Little).unwrap();
    let wanted = [("a", BtfKind::Typedef), ("b", BtfKind::Func), ("bits", BtfKind::Typedef), ("absent", BtfKind::Func)];
    assert_eq!(wanted.map(|(name, kind)| parsed.id_by_type_name_kind(name, kind).ok()), [Some(2), Some(3), None, None]);
}

#[test]
fn damage_is_named() {
    let whole = sample();
    for (bytes, error) in [
        (Vec::new(), BtfError::NotBtf),
        (b"\x7fELF".to_vec(), BtfError::NotBtf),
        (vec![0x9f, 0xeb, 2, 0], BtfError::Version(2)),
        (whole[..whole.len() - 1].to_vec(), BtfError::Truncated),
        (encode(&[&[OUTER, STRUCT << 24 | 9, 0]]), BtfError::Truncated),
        (encode(&[&[0, 99 << 24, 0]]), BtfError::UnknownKind(99)),
    ] {
        assert_eq!(Btf::parse(&bytes).err(), Some(error));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn damage_to_one_type_leaves_those_before_it_readable(at in 88..160_usize, byte: u8) {
        let mut bytes = sample();
        bytes[at] = byte;
        if let Ok(btf) = Btf::parse(&bytes) {
            _ = btf.offset("outer", "inner.a.b");
            prop_assert_eq!(btf.offset("inner", "b"), Some(4));
        }
    }
}
