// One node: its promises, what disturbs them, and what its agent can see.

import { dashboard, increase, rate, variable } from './dashboard';
import { graph, stat, table, timeline } from './panels';
import { COLORS, CONTAINER_STATES, NODE_STATES, UNKNOWN, containerStates, named, nodeStates } from './states';

const here = 'node="$node"';
const container = 'namespace, pod, container';
const containerName = '{{namespace}}/{{pod}}/{{container}}';

const setting = (title: string, description: string, metric: string, label: string) =>
  stat([title, description], `max by (${label}) (pinwarden_${metric}{${here}}) == 1`, {}, `{{${label}}}`);
const cpus = (set: string) => `max(pinwarden_node_cpus{${here}, set="${set}"})`;

export const node = dashboard(
  'node',
  [variable('node', 'up{job="pinwarden"}')],
  [
    [
      4,
      stat(['State', 'The worst verdict on the node.'], nodeStates(here), { mappings: [...NODE_STATES, UNKNOWN] }),
      stat(['Promised CPUs', 'Assigned exclusively to running containers.'], cpus('promised')),
      stat(['Shared CPUs', 'The pool for every other container.'], cpus('shared')),
      setting('CPU policy', "Kubelet's CPU manager policy.", 'kubelet_cpu_policy', 'policy'),
      setting('Mode', "The agent's mode.", 'mode', 'mode'),
      setting('Version', "The agent's version.", 'build_info', 'version'),
    ],
    [
      8,
      table(
        ['Promises', 'The CPUs that each container was promised, and those that the kernel applies.'],
        `max by (${container}, promise, effective) (pinwarden_container_cpuset_info{${here}})`,
      ),
      table(
        ['Active findings', 'For the evidence and the cause, run `pinwarden status` on the node.'],
        `max by (${container}, kind, severity) (pinwarden_finding_active{${here}})`,
      ),
    ],
    [
      8,
      timeline(
        ['Verdicts', 'A gap means that the container was not running, or that the agent was not.'],
        { [containerName]: `max by (${container}) (${containerStates(here)})` },
        CONTAINER_STATES,
      ),
    ],
    [
      8,
      graph(['Foreign time', 'What others ran on promised CPUs. 100% is one CPU.'], 'percentunit', {
        '{{class}}': rate('foreign_seconds_total', here, 'class'),
      }),
      graph(['Escaped time', 'What owners ran outside their promise. 100% is one CPU.'], 'percentunit', {
        [containerName]: rate('escaped_seconds_total', here, container),
      }),
      graph(['Cgroup writes', 'By any process, to the files that bear on CPUs.'], 'none', {
        '{{file}} {{result}}': `${increase('cgroup_writes_total', here, 'file, result')} > 0`,
      }),
    ],
    [
      9,
      timeline(
        ['Sources', 'What the agent can read. `pinwarden doctor` says how to mend what it cannot.'],
        { '{{source}}': `min by (source) (pinwarden_source_up{${here}})` },
        [named(['down', COLORS.unknown], ['up', 'blue'])],
      ),
      graph(['Losses', 'What the agent failed to see, send or store.'], 'none', {
        'probes: {{reason}}': increase('probe_drops_total', here, 'reason'),
        'Events: {{result}}': increase('events_total', `${here}, result!="sent"`, 'result'),
        journal: increase('journal_failures_total', here, 'node'),
      }),
      graph(['Repairs', "The agent's own writes to cpusets."], 'none', {
        '{{result}}': increase('repairs_total', here, 'result'),
      }),
    ],
  ],
);
