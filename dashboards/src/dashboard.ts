// What the three dashboards share: the data source, variables, links and layout.

import * as schema from '@grafana/schema';

export type Name = 'fleet' | 'node' | 'pod';

export const datasource: schema.DataSourceRef = { type: 'prometheus', uid: '${datasource}' };

const GRID_WIDTH = 24;

export function linkTo(name: Name, variables: Record<string, string> = {}) {
  const settings = Object.entries(variables).map(([variable, value]) => `&var-${variable}=${value}`);
  const url = `/d/pinwarden-${name}?\${__url_time_range}&\${datasource:queryparam}${settings.join('')}`;
  return { title: `Show this ${name}`, url };
}

/** A choice among the values of the label of the same name. */
export function variable(name: string, series: string, more: Partial<schema.VariableModel> = {}): schema.VariableModel {
  const query = `label_values(${series}, ${name})`;
  const refresh = schema.VariableRefresh.onTimeRangeChanged;
  return { type: 'query', name, datasource, query, refresh, sort: schema.VariableSort.alphabeticalAsc, ...more };
}

/** Each row is a height and the panels that share its width. */
export function dashboard(name: Name, variables: schema.VariableModel[], rows: [number, ...schema.Panel[]][]): schema.Dashboard {
  const panels: schema.Panel[] = [];
  let y = 0;
  for (const [h, ...row] of rows) {
    const w = GRID_WIDTH / row.length;
    row.forEach((panel, column) => panels.push({ id: panels.length + 1, ...panel, gridPos: { x: column * w, y, w, h } }));
    y += h;
  }
  const others: schema.DashboardLink = {
    type: 'dashboards',
    title: 'pinwarden',
    tags: ['pinwarden'],
    asDropdown: false,
    includeVars: true,
    keepTime: true,
    targetBlank: false,
    icon: 'dashboard',
    tooltip: '',
  };
  return {
    uid: `pinwarden-${name}`,
    title: `pinwarden / ${name}`,
    tags: ['pinwarden'],
    schemaVersion: 39,
    time: { from: 'now-6h', to: 'now' },
    refresh: '1m',
    graphTooltip: schema.DashboardCursorSync.Crosshair,
    links: [others],
    templating: { list: [{ type: 'datasource', name: 'datasource', label: 'data source', query: 'prometheus' }, ...variables] },
    panels,
  };
}

/** `sum by (labels) (rate(…))` of one of the agent's counters. */
export function rate(counter: string, selector: string, labels: string): string {
  return `sum by (${labels}) (rate(pinwarden_${counter}{${selector}}[$__rate_interval]))`;
}

/** How much a counter grew around each point. */
export function increase(counter: string, selector: string, labels: string): string {
  return `sum by (${labels}) (increase(pinwarden_${counter}{${selector}}[$__rate_interval]))`;
}
