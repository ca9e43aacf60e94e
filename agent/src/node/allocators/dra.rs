//! Finds dra-driver-cpu, and reads its claims from the CDI directory.

use std::fs::DirEntry;
use std::path::Path;

use agent_engine::promises::dra::{self, ClaimUsers, Claims};
use agent_engine::status::Authority;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, after};

use super::reader::{Found, Inputs, ParseCache, Reader, is_of_this_boot};
use crate::clock;
use crate::sources::files::Files;
use crate::sources::stamp::Stamp;
use crate::sources::{list, optional};
use cli_common::input::{self, InputError, SizeLimit};

const CDI_DIR: &str = "/var/run/cdi";
const FILE_LIMIT: SizeLimit = SizeLimit::mib(4);
/// Kubelet lists a claim a moment after the driver has prepared it, or never, if it is an init container's.
const LISTED_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct DraReader {
    /// `None` if no CDI file belongs to the driver.
    claims: ParseCache<Result<Option<Claims>, Text>>,
    users: ClaimUsers,
    unlisted_since: Option<Timestamp>,
}

impl Reader for DraReader {
    fn authority(&self) -> Authority {
        Authority::DraDriverCpu
    }

    fn read(&mut self, inputs: &Inputs) -> Result<Found, InputError> {
        let (dir, none) = (Path::new(CDI_DIR), Claims::new());
        let stamp = inputs.stamp(dir)?;
        let claims = match stamp.map(|stamp| self.claims.get(stamp, inputs.now, || read_claims(inputs.host))) {
            Some(Ok(Some(claims))) => claims,
            Some(Err(why)) => return Ok(Found::Unreadable(why.clone())),
            _ if is_registered(inputs.kubelet_dir)? => &none,
            _ => return Ok(Found::Nothing),
        };
        let modified = stamp.map_or(inputs.now, |stamp| clock::from_file_time(stamp.modified));
        let record = self.users.record(claims, modified, inputs.claims, inputs.view);
        self.unlisted_since = self.users.has_unowned_claims(claims).then_some(modified);
        Ok(match record {
            Ok(record) => Found::Promises { record, set_aside: claims.values().collect() },
            Err(error) => Found::Unreadable(InputError::invalid(dir, error).to_string().into()),
        })
    }

    fn wants_claims(&self, now: Timestamp) -> bool {
        self.unlisted_since.is_some_and(|since| after(since, LISTED_WITHIN) > now)
    }
}

/// Reads the driver's claims from the CDI files. Errors in other drivers' files are ignored: those hold no promise.
fn read_claims(host: Files) -> Result<Option<Claims>, Text> {
    let mut all: Option<Claims> = None;
    for path in host.walk(Path::new(CDI_DIR), "json").map_err(|error| Text::from(error.to_string()))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let has_driver_name = name.starts_with("dra.k8s.io-cpu") || name == "dra.cpu.json";
        let parse = |file: &Path| {
            dra::claims(&input::read_text(file, FILE_LIMIT)?).map_err(|error| InputError::invalid(file, error))
        };
        match optional(host.open(&path, parse)) {
            Ok(Some(Some(claims))) => all.get_or_insert_default().extend(claims),
            Err(error) if has_driver_name => return Err(error.to_string().into()),
            _ => {}
        }
    }
    Ok(all)
}

/// Whether the driver has registered with kubelet in this boot. In a rolling update its socket's name has a pod UID.
fn is_registered(kubelet_dir: &Path) -> Result<bool, InputError> {
    let has_driver_name = |socket: &&DirEntry| {
        socket.file_name().to_str().is_some_and(|name| name.starts_with("dra.cpu-") && name.ends_with("-reg.sock"))
    };
    for socket in optional(list(&kubelet_dir.join("plugins_registry")))?.iter().flatten().filter(has_driver_name) {
        if optional(Stamp::of(&socket.path()))?.as_ref().is_some_and(is_of_this_boot) {
            return Ok(true);
        }
    }
    Ok(false)
}
