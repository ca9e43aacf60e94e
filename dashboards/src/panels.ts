// The kinds of panel that the dashboards use. Every object is checked against @grafana/schema's types.

import * as schema from '@grafana/schema';
import type * as Stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as Timeline from '@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen';
import type * as Table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as Graph from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

import { datasource, linkTo } from './dashboard';
import { COLORS, UNKNOWN } from './states';

/** A title, and what the panel means. */
type Heading = [title: string, description: string];
/** PromQL by legend. */
type Queries = Record<string, string>;

const legend: schema.VizLegendOptions = { showLegend: true, placement: 'bottom', calcs: [] };
const tooltip: schema.VizTooltipOptions = { mode: schema.TooltipDisplayMode.Multi, sort: schema.SortOrder.Descending };

/** Grafana's default thresholds are green, which would show whatever has no colour of its own as healthy. */
function colored(above: schema.Threshold[] = []): schema.FieldConfig {
  const steps = [{ value: null, color: 'text' }, ...above];
  return { color: { mode: schema.FieldColorModeId.Thresholds }, thresholds: { mode: schema.ThresholdsMode.Absolute, steps } };
}

function panel(type: string, [title, description]: Heading, queries: Queries, query = {}): schema.Panel {
  const targets = Object.entries(queries).map(([legendFormat, expr], index) => {
    return { refId: String.fromCharCode(65 + index), datasource, expr, legendFormat, ...query };
  });
  return { type, title, description, datasource, targets };
}

/** One present value. It is instant, so that an agent's last word does not outlive it. */
export function stat(heading: Heading, expr: string, field: schema.FieldConfig = {}, legendFormat = ''): schema.Panel {
  const options = {
    colorMode: schema.BigValueColorMode.Value,
    graphMode: schema.BigValueGraphMode.None,
    justifyMode: schema.BigValueJustifyMode.Auto,
    textMode: legendFormat ? schema.BigValueTextMode.Name : schema.BigValueTextMode.Value,
    orientation: schema.VizOrientation.Auto,
    reduceOptions: { calcs: ['last'] },
    percentChangeColorMode: schema.PercentChangeColorMode.Standard,
    showPercentChange: false,
    wideLayout: true,
  } satisfies Stat.Options;
  const defaults = { ...colored(), mappings: [UNKNOWN], noValue: 'unknown', ...field };
  const base = panel('stat', heading, { [legendFormat]: expr }, { instant: true });
  return { ...base, options, fieldConfig: { defaults, overrides: [] } };
}

/** A count that takes a state's colour unless it is zero. */
export function count(heading: Heading, expr: string, state: keyof typeof COLORS): schema.Panel {
  return stat(heading, expr, colored([{ value: 1, color: COLORS[state] }]));
}

export function graph(heading: Heading, unit: string, queries: Queries): schema.Panel {
  const custom = { lineInterpolation: schema.LineInterpolation.StepAfter, fillOpacity: 10 } satisfies Graph.FieldConfig;
  const defaults = { unit, min: 0, color: { mode: schema.FieldColorModeId.PaletteClassic }, custom };
  const options = { legend, tooltip } satisfies Graph.Options;
  return { ...panel('timeseries', heading, queries), options, fieldConfig: { defaults, overrides: [] } };
}

/** A graph with one series for each verdict, in that verdict's colour. */
export function verdictGraph(heading: Heading, expr: string): schema.Panel {
  const base = graph(heading, 'none', { '{{verdict}}': expr });
  const overrides = Object.entries(COLORS).map(([verdict, fixedColor]) => {
    const value: schema.FieldColor = { mode: schema.FieldColorModeId.Fixed, fixedColor };
    return { matcher: { id: 'byName', options: verdict }, properties: [{ id: 'color', value }] };
  });
  return { ...base, fieldConfig: { defaults: base.fieldConfig?.defaults ?? {}, overrides } };
}

export function timeline(heading: Heading, queries: Queries, mappings: schema.ValueMapping[]): schema.Panel {
  const options = {
    legend: { ...legend, showLegend: false },
    tooltip: { ...tooltip, mode: schema.TooltipDisplayMode.Single },
    mergeValues: true,
    perPage: 20,
    rowHeight: 0.8,
    showValue: schema.VisibilityMode.Auto,
  } satisfies Timeline.Options;
  const custom = { fillOpacity: 80, lineWidth: 0 } satisfies Timeline.FieldConfig;
  // Not by thresholds, which this panel would show in place of the mappings.
  const color = { mode: schema.FieldColorModeId.Fixed, fixedColor: COLORS.unknown };
  const fieldConfig = { defaults: { color, mappings, custom }, overrides: [] };
  return { ...panel('state-timeline', heading, queries), options, fieldConfig };
}

/** A row for each series and a column for each label. Nodes and pods link to their dashboards. */
export function table(heading: Heading, expr: string, value?: [name: string, mappings: schema.ValueMapping[]]): schema.Panel {
  const cell = (column: string) => `\${__data.fields.${column}}`;
  const column = (name: string, properties: Record<string, unknown>) => ({
    matcher: { id: 'byName', options: name },
    properties: Object.entries(properties).map(([id, value]) => ({ id, value })),
  });
  const overrides = [
    column('node', { links: [linkTo('node', { node: cell('node') })] }),
    column('pod', { links: [linkTo('pod', { namespace: cell('namespace'), pod: cell('pod') })] }),
  ];
  if (value) {
    const cellOptions: schema.TableCellOptions = { type: schema.TableCellDisplayMode.ColorText };
    overrides.push(column('Value', { displayName: value[0], mappings: value[1], 'custom.cellOptions': cellOptions }));
  }
  const order = ['node', 'namespace', 'pod', 'container'].map((label, index) => [label, index]);
  const organize = { excludeByName: { Time: true, Value: !value }, indexByName: Object.fromEntries(order) };
  return {
    ...panel('table', heading, { '': expr }, { instant: true, format: 'table' }),
    options: { showHeader: true, frameIndex: 0 } satisfies Table.Options,
    fieldConfig: { defaults: colored(), overrides },
    transformations: [{ id: 'organize', options: organize }],
  };
}
