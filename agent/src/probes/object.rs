//! Fits the embedded programs to this kernel, by writing its offsets into their instructions.

use std::collections::BTreeMap;

use agent_common::{Constants, FIELD_MARK, Field, PLACEHOLDER};
use agent_engine::text::Text;
use agent_engine::view::Source;

use super::btf::Btf;
use super::programs::readers_of;

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));

const MOVE_IMMEDIATE: u8 = 0xb7;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_TO_NEXT: Instruction = [0x05, 0, 0, 0, 0, 0, 0, 0];
/// A load has 15 bits for an offset, to which a probe adds at most one word.
const LARGEST_OFFSET: u32 = 0x7fff - 8;

/// One BPF instruction. In the object they are aligned to their size.
type Instruction = [u8; 8];

/// The value of the constant for which a BPF instruction is a placeholder: one with this `opcode`, whose operand is
/// `base` plus an index into `constants`. `None` for any other instruction.
fn wanted(instruction: Instruction, opcode: u8, base: usize, constants: &Constants) -> Option<u32> {
    let [code, _, 0, 0, operand @ ..] = instruction else { return None };
    let index = (u32::from_le_bytes(operand) as usize).checked_sub(base).filter(|_| code == opcode)?;
    constants.get(index).copied()
}

/// A copy of the embedded object, with `constants` patched into its instructions.
pub(super) fn fitted(constants: &Constants) -> Vec<u8> {
    let mut object = OBJECT.to_vec();
    let mut marked = None;
    for instruction in object.as_chunks_mut::<8>().0 {
        if let Some(offset) = marked.take() {
            let within = u32::from(u16::from_le_bytes([instruction[2], instruction[3]]));
            instruction[2..4].copy_from_slice(&u32::to_le_bytes(offset + within)[..2]);
        } else if let Some(constant) = wanted(*instruction, MOVE_IMMEDIATE, PLACEHOLDER, constants) {
            instruction[4..].copy_from_slice(&constant.to_le_bytes());
        } else if let Some(offset) = wanted(*instruction, JUMP_IF_EQUAL, FIELD_MARK, constants) {
            (*instruction, marked) = (JUMP_TO_NEXT, Some(offset));
        }
    }
    object
}

/// Finds the fields' offsets in the kernel's BTF, and the sources that cannot work for lack of one.
pub(super) fn offsets(btf: &Btf) -> (Constants, BTreeMap<Source, Text>) {
    let (mut offsets, mut failures) = ([0; _], BTreeMap::new());
    for &field in Field::ALL {
        let (structure, paths) = field.location();
        let why = match paths.iter().find_map(|path| btf.offset(structure, path)) {
            Some(offset) if offset <= LARGEST_OFFSET => {
                offsets[field as usize] = offset;
                continue;
            }
            Some(_) => format!("this kernel's {structure}.{} is out of the probes' reach", paths[0]),
            None => format!("this kernel has no {structure}.{}", paths[0]),
        };
        failures.extend(readers_of(field).iter().map(|&source| (source, why.as_str().into())));
    }
    (offsets, failures)
}

#[cfg(test)]
mod tests {
    use agent_common::PID_NAMESPACE;

    use super::*;

    fn instructions(object: &[u8]) -> &[Instruction] {
        object.as_chunks().0
    }

    #[test]
    fn each_constant_is_asked_for_and_no_question_is_left() {
        let filled = fitted(&[0; _]);
        for index in 0..=PID_NAMESPACE {
            let operands = [PLACEHOLDER, FIELD_MARK].map(|base| u32::try_from(base + index).unwrap().to_le_bytes());
            let occurs = |object| {
                instructions(object)
                    .iter()
                    .any(|instruction| operands.iter().any(|operand| instruction[4..] == *operand))
            };
            assert!(occurs(OBJECT) && !occurs(&filled), "constant {index}");
        }
    }

    #[test]
    fn each_mark_is_followed_by_a_load_which_gets_the_offset() {
        const LOADS: [u8; 3] = [0x61, 0x71, 0x79];
        let constants = [LARGEST_OFFSET; _];
        let filled = fitted(&constants);
        let pairs = instructions(OBJECT).array_windows().zip(instructions(&filled).array_windows());
        let marked = pairs.filter(|([mark, _], _)| wanted(*mark, JUMP_IF_EQUAL, FIELD_MARK, &constants).is_some());
        let mut offsets = std::collections::BTreeSet::new();
        for (_, [jump, load]) in marked {
            assert!(*jump == JUMP_TO_NEXT && LOADS.contains(&load[0]), "{jump:x?} {load:x?}");
            offsets.insert(i16::from_le_bytes([load[2], load[3]]));
        }
        assert_eq!(offsets, [i16::MAX - 8, i16::MAX].into());
    }
}
