// Verdicts as numbers that sort from best to worst, and their colours. Only `held` is green.

import { MappingType, SpecialValueMatch, type ValueMapping } from '@grafana/schema';

export const COLORS = { exempt: 'gray', held: 'green', settling: 'yellow', unknown: 'purple', broken: 'red' };

const VERDICTS = Object.keys(COLORS);
const rank = (verdict: keyof typeof COLORS) => VERDICTS.indexOf(verdict);

/** Names and colours for 0, 1, 2 and so on. */
export function named(...states: [text: string, color: string][]): ValueMapping {
  const options = states.map(([text, color], index) => [index, { text, color, index }]);
  return { type: MappingType.ValueToText, options: Object.fromEntries(options) };
}

export const UNKNOWN: ValueMapping = {
  type: MappingType.SpecialValue,
  options: { match: SpecialValueMatch.NullAndNan, result: { text: 'unknown', color: COLORS.unknown } },
};

export const CONTAINER_STATES = [named(...Object.entries(COLORS))];
export const NODE_STATES = [named(['nothing to verify', COLORS.exempt], ...Object.entries(COLORS).slice(1))];

/** Each container's verdict as its rank. */
export function containerStates(selector: string): string {
  const ranked = (verdict: string, index: number) =>
    `(pinwarden_container_verdict{${selector}, verdict="${verdict}"} == 1) * ${index}`;
  return VERDICTS.map(ranked).join('\nor ');
}

/** 1 for a node whose agent cannot see or does not answer, else 0. */
export function blind(selector: string): string {
  return `max by (node) (pinwarden_blind{${selector}} or 1 - up{job="pinwarden", ${selector}})`;
}

/** Each node's worst verdict. A blind node is at best unknown. */
export function nodeStates(selector: string): string {
  return `max by (node) (${containerStates(selector)}\nor ${blind(selector)} * ${rank('unknown')})`;
}
