// Prints the dashboards by name, for `cargo xtask generate`.

import { fleet } from './fleet';
import { node } from './node';
import { pod } from './pod';

console.log(JSON.stringify({ fleet, node, pod }));
