// Every node: is anything broken, and is anything unseen?

import { dashboard, increase, rate, variable } from './dashboard';
import { count, graph, stat, table, timeline, verdictGraph } from './panels';
import { NODE_STATES, UNKNOWN, blind, nodeStates } from './states';

const nodes = 'node=~"$nodes"';

/** 0 only where some agent answers; with none there is no value, which shows as unknown. */
const containers = (verdict: string) =>
  `sum(pinwarden_container_verdict{${nodes}, verdict="${verdict}"}) or sum(pinwarden_blind{${nodes}}) * 0`;

const verdictTime = (verdicts: string) =>
  `sum by (namespace) (sum_over_time(pinwarden_container_verdict{${nodes}, verdict=~"${verdicts}"}[$__range]))`;

const owner = 'node, namespace, pod, container';
const promisedTime = (filter: string) => rate('promised_cpu_seconds_total', nodes + filter, owner);

export const fleet = dashboard(
  'fleet',
  [
    variable('node', 'up{job="pinwarden"}', {
      name: 'nodes',
      multi: true,
      includeAll: true,
      allValue: '.+',
      current: { text: 'All', value: '$__all' },
    }),
  ],
  [
    [
      4,
      stat(['Fleet', 'The worst state of any node.'], `max(${nodeStates(nodes)})`, { mappings: [...NODE_STATES, UNKNOWN] }),
      count(['Blind nodes', 'Nodes whose agent cannot see or does not answer.'], `sum(${blind(nodes)})`, 'unknown'),
      count(['Broken', 'Containers whose promise is broken.'], containers('broken'), 'broken'),
      count(['Unknown', 'Containers whose promise cannot be verified.'], containers('unknown'), 'unknown'),
      count(['Settling', 'Containers whose CPUs are changing hands.'], containers('settling'), 'settling'),
      count(['Held', 'Containers whose promise is proven.'], containers('held'), 'held'),
    ],
    [
      8,
      table(
        ['Open incidents', 'Each by the finding that caused it.'],
        `max by (node, namespace, pod, container, kind) (pinwarden_incident_active{${nodes}})`,
      ),
      table(['Nodes', "The worst verdict on each, worst first."], `sort_desc(${nodeStates(nodes)})`, ['state', NODE_STATES]),
    ],
    [
      6,
      stat(
        ['Time held, by namespace', "The share of the watched time in the dashboard's range, as `report` gives it."],
        `${verdictTime('held')} / (${verdictTime('held|settling|broken')} > 0)`,
        { unit: 'percentunit', decimals: 3 },
        '{{namespace}}',
      ),
    ],
    [
      8,
      graph(['Noisiest promises', 'The ten containers that lose the most time to others while they are runnable, in CPUs.'], 'percentunit', {
        '{{node}} {{namespace}}/{{pod}}/{{container}}': `topk(10, ${rate('lost_seconds_total', nodes, owner)})`,
      }),
      graph(['Stalls', 'By the class of their culprit.'], 'none', { '{{class}}': increase('stall_seconds_count', nodes, 'class') }),
    ],
    [
      8,
      graph(['Idlest promises', 'The ten containers that leave the largest share of their promised CPUs idle.'], 'percentunit', {
        '{{node}} {{namespace}}/{{pod}}/{{container}}': `topk(10, ${promisedTime(', state="idle"')} / (${promisedTime('')} > 0))`,
      }),
      graph(['Who waits, and why', 'The ten largest waits for a promised CPU, by culprit. 100% is one thread.'], 'percentunit', {
        '{{node}} {{namespace}}/{{pod}}/{{container}} {{class}}': `topk(10, ${rate('waited_seconds_total', nodes, `${owner}, class`)} > 0)`,
      }),
    ],
    [
      8,
      graph(['Largest pod that still fits', 'In CPUs, as whole cores of one NUMA node, on the best node.'], 'none', {
        'on one NUMA node': `max(pinwarden_free_core_cpus{${nodes}})`,
        'across NUMA nodes': `max(sum by (node) (pinwarden_free_core_cpus{${nodes}}))`,
      }),
      graph(['Free whole cores', 'The ten NUMA nodes with the most.'], 'none', {
        '{{node}} NUMA {{numa}}': `topk(10, max by (node, numa) (pinwarden_free_cores{${nodes}}))`,
      }),
    ],
    [9, timeline(['Nodes over time', 'A gap means that the node had no agent.'], { '{{node}}': nodeStates(nodes) }, NODE_STATES)],
    [
      8,
      verdictGraph(['Containers', 'Those with a promise, by verdict.'], `sum by (verdict) (pinwarden_container_verdict{${nodes}})`),
      graph(['Findings raised', 'Those that ended between two scrapes included.'], 'none', {
        '{{kind}}': `${increase('findings_total', nodes, 'kind')} > 0`,
      }),
    ],
    [
      8,
      graph(['Time to each resize stage', 'From the request; the 90th percentile over an hour.'], 's', {
        '{{stage}}': `histogram_quantile(0.9, sum by (stage, le) (rate(pinwarden_resize_stage_seconds_bucket{${nodes}}[1h]))) >= 0`,
      }),
      graph(['Admission predictions', 'Whether kubelet chose the CPUs that the engine predicted.'], 'none', {
        '{{result}}': increase('admission_predictions_total', nodes, 'result'),
      }),
    ],
  ],
);
