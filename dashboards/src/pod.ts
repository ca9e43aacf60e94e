// One pod: what it was granted, promised and given, and its resizes.

import { dashboard, rate, variable } from './dashboard';
import { graph, stat, table, timeline } from './panels';
import { CONTAINER_STATES, UNKNOWN, containerStates, named } from './states';

const here = 'namespace="$namespace", pod="$pod"';
const gauge = (metric: string, labels = 'container') => `max by (${labels}) (pinwarden_${metric}{${here}})`;

/** A row that is coloured for as long as its series exists. */
const present = (text: string, color: string) => [named(['', 'transparent'], [text, color])];

export const pod = dashboard(
  'pod',
  [
    variable('namespace', 'pinwarden_promised_cpus'),
    variable('pod', 'pinwarden_promised_cpus{namespace="$namespace"}'),
  ],
  [
    [
      5,
      stat(['Verdict', "The worst among the pod's containers."], `max(${containerStates(here)})`, {
        mappings: [...CONTAINER_STATES, UNKNOWN],
      }),
      table(
        ['CPUs', 'The promise now, the promise at admission, and what the kernel applies.'],
        gauge('container_cpuset_info', 'node, container, promise, baseline, effective'),
      ),
    ],
    [
      7,
      timeline(
        ['Verdicts', 'A gap means that the container was not running, or that the agent was not.'],
        { '{{container}}': `max by (container) (${containerStates(here)})` },
        CONTAINER_STATES,
      ),
      timeline(
        ['Findings', 'For the whole story, run `pinwarden explain NAMESPACE/POD` on the node.'],
        { '{{container}} {{kind}}': gauge('finding_active', 'container, kind') },
        present('active', 'orange'),
      ),
    ],
    [
      8,
      graph(['Size', 'In CPUs. The lines part during a resize and when a promise is broken.'], 'none', {
        '{{container}} requested': gauge('resize_target_cpus'),
        '{{container}} granted': gauge('granted_cpus'),
        '{{container}} promised': gauge('promised_cpus'),
        '{{container}} effective': gauge('effective_cpus'),
      }),
      timeline(
        ['Resizes', 'The state of the latest resize, and the last stage that it reached.'],
        { '{{container}} {{state}}: {{stage}}': gauge('resize_state', 'container, state, stage') },
        present(' ', 'blue'),
      ),
      graph(['Unfinished resize', 'Time since it was requested.'], 's', { '{{container}}': gauge('resize_age_seconds') }),
    ],
    [
      8,
      graph(['Promised CPU time', 'Used by the pod, idle, or taken from it. 100% is one CPU.'], 'percentunit', {
        '{{container}} {{state}}': rate('promised_cpu_seconds_total', here, 'container, state'),
      }),
      graph(['Waiting', 'Its threads runnable and not running, by culprit. 100% is one thread.'], 'percentunit', {
        '{{container}} {{class}}': `${rate('waited_seconds_total', here, 'container, class')} > 0`,
      }),
    ],
    [
      8,
      graph(['Foreign and escaped time', 'Others on its CPUs, and the pod off them. 100% is one CPU.'], 'percentunit', {
        '{{container}} foreign: {{class}}': rate('foreign_seconds_total', here, 'container, class'),
        '{{container}} escaped': rate('escaped_seconds_total', here, 'container'),
      }),
      graph(['Longest disturbance', 'The longest stretch that another task has held one of its CPUs.'], 's', {
        '{{container}} {{class}}': gauge('foreign_longest_seconds', 'container, class'),
      }),
      graph(['Migrations', 'Moves of its threads between CPUs.'], 'ops', {
        '{{container}} {{scope}}': rate('migrations_total', here, 'container, scope'),
      }),
    ],
  ],
);
