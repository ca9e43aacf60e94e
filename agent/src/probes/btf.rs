//! Finds the offsets of structure members in a kernel's BTF.
//!
//! The format is that of the kernel's `Documentation/bpf/btf.rst`: a header, the types, and the strings. A type is
//! three words (name, kind and count, size or target) and then as many more as its kind and count call for.

use std::ffi::CStr;

const MAGIC: [u8; 2] = 0xeb9f_u16.to_le_bytes();
/// How deep members without a name, and chains of typedefs, may nest.
const MAX_DEPTH: u32 = 16;
/// The most members that one look-up visits; `task_struct` has about 300.
const MAX_VISITS: u32 = 100_000;

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtfError {
    #[error("not little-endian BTF")]
    NotBtf,
    #[error("BTF of unknown version {0}")]
    Version(u8),
    #[error("the BTF is cut short")]
    Truncated,
    #[error("the BTF has a type of unknown kind {0}")]
    UnknownKind(u32),
}

pub struct Btf<'a> {
    words: &'a [[u8; 4]],
    strings: &'a [u8],
    /// Where each type starts in `words`; type 1 is first.
    starts: Vec<usize>,
    structures: Vec<Type<'a>>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    info: u32,
    target: u32,
    rest: &'a [[u8; 4]],
}

struct Member {
    type_id: u32,
    bit_offset: u32,
}

impl<'a> Btf<'a> {
    /// Parses the kernel's BTF, and indexes its types.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BtfError> {
        match bytes {
            [low, high, 1, ..] if [*low, *high] == MAGIC => {}
            [low, high, version, ..] if [*low, *high] == MAGIC => return Err(BtfError::Version(*version)),
            _ => return Err(BtfError::NotBtf),
        }
        let header = |index: usize| Some(u32::from_le_bytes(*bytes.as_chunks().0.get(index)?) as usize);
        let section = |index| bytes.get(header(1)?..)?.get(header(index)?..)?.get(..header(index + 1)?);
        let (types, strings) = section(2).zip(section(4)).ok_or(BtfError::Truncated)?;

        let (words, mut starts, mut next) = (types.as_chunks().0, Vec::new(), 0);
        let mut structures = Vec::new();
        while next < words.len() {
            let found = Type::at(words, next).ok_or(BtfError::Truncated)?;
            starts.push(next);
            if found.kind() == STRUCT {
                structures.push(found);
            }
            next += found.length_in_words()?;
        }
        if next > words.len() {
            return Err(BtfError::Truncated);
        }
        Ok(Self { words, strings, starts, structures })
    }

    /// The offset in bytes of a member such as `root.dentry`. A bit field has none.
    pub fn offset(&self, structure: &str, path: &str) -> Option<u32> {
        let mut visits = MAX_VISITS;
        // A driver may define an unrelated structure of the same name, so try each.
        self.structures.iter().filter(|found| self.is_named(found.name, structure)).find_map(|&outermost| {
            let (mut within, mut bits) = (Some(outermost), 0_u32);
            for name in path.split('.') {
                let member = self.member(within?, name, 0, &mut visits)?;
                bits = bits.checked_add(member.bit_offset)?;
                within = self.aggregate(member.type_id);
            }
            bits.is_multiple_of(8).then_some(bits / 8)
        })
    }

    /// Builds BTF with only the named typedefs and functions, under their original IDs and with no target types.
    pub fn outline(&self, names: &[String]) -> Vec<u8> {
        const HEADER_BYTES: u32 = 24;
        let (mut words, mut strings, mut used) = (Vec::new(), vec![0], 0);
        let mut names: Vec<_> = names.iter().map(String::as_bytes).collect();
        names.sort_unstable();
        let longest = names.iter().map(|name| name.len()).max().unwrap_or(0);
        for found in self.starts.iter().filter_map(|&start| Type::at(self.words, start)) {
            let name = if matches!(found.kind(), TYPEDEF | FUNCTION) { self.name(found.name, longest) } else { None };
            match name.filter(|name| names.binary_search(name).is_ok()).zip(u32::try_from(strings.len()).ok()) {
                Some((name, offset)) => {
                    words.extend([offset, found.kind() << 24, 0]);
                    strings.extend(name.iter().chain(&[0]));
                    used = words.len();
                }
                None => words.extend([0, POINTER << 24, 0]),
            }
        }
        let [type_bytes, string_bytes] =
            [4 * used, strings.len()].map(|bytes| u32::try_from(bytes).unwrap_or(u32::MAX));
        let header =
            [u32::from_le_bytes([MAGIC[0], MAGIC[1], 1, 0]), HEADER_BYTES, 0, type_bytes, type_bytes, string_bytes];
        header.iter().chain(&words[..used]).flat_map(|word| word.to_le_bytes()).chain(strings).collect()
    }

    /// Finds member `wanted` of `within`, also inside anonymous members. `visits` is the remaining search budget.
    fn member(&self, within: Type, wanted: &str, depth: u32, visits: &mut u32) -> Option<Member> {
        for words in within.rest.as_chunks::<3>().0.iter().take(within.count()) {
            *visits = visits.checked_sub(1)?;
            let [name, type_id, place] = words.map(u32::from_le_bytes);
            let (field_bits, bit_offset) =
                if within.has_bit_fields() { (place >> 24, place & 0xff_ffff) } else { (0, place) };
            if name != 0 && self.is_named(name, wanted) {
                return (field_bits == 0).then_some(Member { type_id, bit_offset });
            }
            if name == 0
                && depth < MAX_DEPTH
                && let Some(inner) = self.aggregate(type_id)
                && let Some(found) = self.member(inner, wanted, depth + 1, visits)
            {
                return Some(Member { bit_offset: bit_offset.checked_add(found.bit_offset)?, ..found });
            }
        }
        None
    }

    /// The structure or union behind any typedefs and qualifiers.
    fn aggregate(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = Type::at(self.words, *self.starts.get((id as usize).checked_sub(1)?)?)?;
            match found.kind() {
                STRUCT | UNION => return Some(found),
                // typedef, volatile, const, restrict; type tag
                8..=11 | 18 => id = found.target,
                _ => break,
            }
        }
        None
    }

    /// The string at offset `name`, or `None` if it is longer than `limit`.
    fn name(&self, name: u32, limit: usize) -> Option<&'a [u8]> {
        let text = self.strings.get(name as usize..)?;
        CStr::from_bytes_until_nul(text.get(..=limit).unwrap_or(text)).ok().map(CStr::to_bytes)
    }

    /// Whether the string at offset `name` is `wanted`.
    fn is_named(&self, name: u32, wanted: &str) -> bool {
        let after = self.strings.get(name as usize..).and_then(|text| text.strip_prefix(wanted.as_bytes()));
        after.is_some_and(|after| after.first() == Some(&0))
    }
}

impl<'a> Type<'a> {
    /// Decodes the type that starts at word `start`.
    fn at(words: &'a [[u8; 4]], start: usize) -> Option<Self> {
        let (head, rest) = words.get(start..)?.split_first_chunk::<3>()?;
        let [name, info, target] = head.map(u32::from_le_bytes);
        Some(Self { name, info, target, rest })
    }

    /// The `BTF_KIND_*` value. Newer kernels widened the kind and the count into bits that older ones leave zero.
    fn kind(self) -> u32 {
        self.info >> 24 & 0x7f
    }

    /// The `vlen` field: the number of members, parameters or values.
    fn count(self) -> usize {
        (self.info & 0xff_ffff) as usize
    }

    /// Whether the structure's member offsets also encode the sizes of bit fields.
    fn has_bit_fields(self) -> bool {
        self.info >> 31 != 0
    }

    /// The size of this type's entry in BTF, in 32-bit words.
    fn length_in_words(self) -> Result<usize, BtfError> {
        Ok(3 + match self.kind() {
            // pointer; forward, typedef, volatile, const, restrict, function; float; type tag
            2 | 7..=12 | 16 | 18 => 0,
            // integer, variable, declaration tag
            1 | 14 | 17 => 1,
            // array
            3 => 3,
            // enum, function prototype
            6 | 13 => 2 * self.count(),
            // data section, 64-bit enum
            STRUCT | UNION | 15 | 19 => 3 * self.count(),
            unknown => return Err(BtfError::UnknownKind(unknown)),
        })
    }
}

// The fuzz target includes this file by its path, where the usual lookup would miss.
#[cfg(test)]
#[path = "btf/tests.rs"]
mod tests;
