//! Finds nri-plugins' resource policies, and reads the cache of the topology-aware one.

use std::path::Path;

use agent_engine::promises::nri::{self, Cache};
use agent_engine::status::Authority;
use agent_engine::text::Text;

use super::reader::{Found, Inputs, ParseCache, Reader, is_of_this_boot};
use super::unfollowed;
use crate::clock;
use cli_common::input::{self, InputError, SizeLimit};

const CACHE: &str = "/var/lib/nri-resource-policy/cache";
/// Large, because the cache has each container's environment and mounts.
const CACHE_LIMIT: SizeLimit = SizeLimit::mib(32);

#[derive(Default)]
pub(super) struct NriReader(ParseCache<Result<Cache, InputError>>);

impl Reader for NriReader {
    fn authority(&self) -> Authority {
        Authority::NriTopologyAware
    }

    fn read(&mut self, inputs: &Inputs) -> Result<Found, InputError> {
        let path = Path::new(CACHE);
        let Some(stamp) = inputs.stamp(path)? else { return Ok(Found::Nothing) };
        let parse = |file: &Path| {
            nri::cache(&input::read_text(file, CACHE_LIMIT)?).map_err(|error| InputError::invalid(file, error))
        };
        let found = match self.0.get(stamp, inputs.now, || inputs.host.open(path, parse)) {
            Ok(Cache::TopologyAware(grants)) => Found::Promises {
                record: grants.record(clock::from_file_time(stamp.modified), inputs.view),
                set_aside: grants.cpus(),
            },
            Ok(Cache::OtherPolicy(name)) => {
                Found::Unsupported(unfollowed::unsupported_message(&format!("nri-plugins' {name} policy"), CACHE))
            }

            Err(error) => Found::Unreadable(Text::from(error.to_string())),
        };
        // A promise to a running container dates from this boot, whatever the file's mtime says.
        let is_in_force = matches!(&found, Found::Promises { record, .. } if !record.promises.is_empty());
        Ok(if is_in_force || is_of_this_boot(&stamp) { found } else { Found::Nothing })
    }
}
