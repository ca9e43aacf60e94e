//! The checks of the chart, the alerts and the dashboards that need no node.

use std::fs::{self, File};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::sources::{CHART, VERSION, helm, read_source, render};
use super::{dashboards, generated, platforms};
use crate::host::process::{output, run, tool};
use crate::host::workspace;

const SAMPLE: &str = "dashboards/sample.prom";

/// Helm flags that turn on everything that the chart can render.
const EVERYTHING: &str = "--set mode=manage,dryRun=true,privileged=false,kubeletConfig=/etc/kubelet.yaml \
    --set exempt={kubevirt,ran/app=du},noiseBudget=0.5%,settle=30s,clearAfter=1m30s,listen.address=:: \
    --set manage.reservedCpus=0,manage.policyOptions.full-pcpus-only=true,manage.topologyPolicy=restricted \
    --set manage.topologyScope=pod,manage.preferQuiet=true,manage.bindMemory=true,podMonitor.enabled=true,prometheusRule.enabled=true \
    --set dashboards.enabled=true,resizeGates.enabled=true,writeProbe=fanotify,securityContextConstraints=true \
    --set queries.subjects[0].kind=Group,queries.subjects[0].name=on-call";

/// Checks that the generated files are current, and runs every check of the chart, the alerts and the dashboards.
pub fn check() -> Result<()> {
    generated::each(|path, expected| {
        let current = fs::read_to_string(path).is_ok_and(|found| found == expected);
        ensure!(current, "{} is out of date: run `cargo xtask generate`", path.display());
        Ok(())
    })?;
    bad_values_are_refused_by_name()?;
    write_access_follows_the_mode()?;
    platforms::check()?;
    alerts_pass_their_tests()?;
    queries_name_real_metrics()?;
    chart_is_sound()?;
    println!("The chart, the manifests, the alerts and the dashboards are in order");
    Ok(())
}

/// Lints the chart, and checks its `appVersion` and that `docs/cli.md` has every variable that it sets.
fn chart_is_sound() -> Result<()> {
    for flags in ["", EVERYTHING] {
        output(helm()?.args(["lint", "--strict", CHART]).args(flags.split_whitespace()))?;
    }
    let chart: Value = serde_saphyr::from_str(&read_source(&format!("{CHART}/Chart.yaml"))?)?;
    ensure!(chart["appVersion"] == VERSION, "the chart's appVersion is not {VERSION}");
    let reference = read_source("docs/cli.md")?;
    for variable in words(&render(EVERYTHING)?).filter(|word| word.starts_with("PINWARDEN_")) {
        ensure!(words(&reference).any(|word| word == variable), "the chart sets {variable}, which docs/cli.md lacks");
    }
    Ok(())
}

/// Checks that the chart rejects each invalid value with an error that names it.
fn bad_values_are_refused_by_name() -> Result<()> {
    for setting in [
        "mode=enforce",
        "kubeletDir=var/lib/kubelet",
        "kubeletdir=/var/lib/kubelet",
        "stateDir=/",
        "privileged=no",
        "writeProbe=inotify",
        "securityContextConstraints=yes",
        "image.architectures=amd64",
        "exempt={ran;kube-system}",
        "noiseBudget=5",
        "settle=soon",
        "listen.port=70000",
        "resources.requests.cpu=1",
        "resources.requests.cpu=2000m",
        "manage.topologyPolicy=strict",
        "podMonitor.interval=15",
        "prometheusRule.alerts.PinwardenBlnid.for=1m",
    ] {
        let Err(refusal) = render(&format!("--set {setting}")) else { bail!("the chart accepts {setting}") };
        let refusal = refusal.to_string().replace(setting, "");
        let path = setting.split('=').next().unwrap_or_default().trim_end_matches(".for");
        ensure!(path.split('.').all(|field| refusal.contains(field)), "{path} is not named in: {refusal}");
    }
    Ok(())
}

/// Checks that the chart grants write access to cgroups, pods and systemd only in the modes that need it.
fn write_access_follows_the_mode() -> Result<()> {
    for (values, cgroups, pods) in [
        ("mode=observe", false, false),
        ("mode=repair", true, false),
        ("mode=manage", true, true),
        ("mode=manage,dryRun=true", false, false),
        ("mode=observe,manage.keepAccess=true", true, true),
    ] {
        let yaml = render(&format!("--set privileged=false,{values}"))?;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&yaml)?;
        let list = |kind: &str, pointer| {
            let object = objects.iter().find(|object| object["kind"] == kind);
            object.and_then(|object| object.pointer(pointer)?.as_array()).with_context(|| format!("no {kind}{pointer}"))
        };
        let mounts = list("DaemonSet", "/spec/template/spec/containers/0/volumeMounts")?;
        let mount = |name| mounts.iter().find(|mount| mount["name"] == name);
        let verbs = list("ClusterRole", "/rules/0/verbs")?;
        let granted = (
            mount("cgroups").is_some_and(|mount| mount["readOnly"] != true),
            verbs.iter().any(|verb| verb != "list" && verb != "watch"),
            mount("systemd").is_some(),
        );
        ensure!(mount("nri").is_some() == (values == "mode=manage"), "{values} is wrong about the NRI socket");
        ensure!(granted == (cgroups, pods, cgroups), "{values} gives cgroups, pods, systemd: {granted:?}");
        let capabilities = list("DaemonSet", "/spec/template/spec/containers/0/securityContext/capabilities/add")?;
        ensure!(capabilities.contains(&"SYS_NICE".into()) == cgroups, "{values} gives {capabilities:?}");
        ensure!(yaml.contains("post-delete") == pods, "{values} is wrong about the uninstall hook");
        ensure!(!yaml.contains("nodes/proxy") && !yaml.contains(".sock"), "{values} reaches kubelet or the runtime");
    }
    Ok(())
}

/// Runs promtool on the metrics and alerts, and checks that each alert has a runbook, a test and a schema entry.
fn alerts_pass_their_tests() -> Result<()> {
    let promtool = |arguments: &str| {
        let mut command = tool("promtool")?;
        command.args(arguments.split(' ')).current_dir(workspace()).stdin(File::open(workspace().join(SAMPLE))?);
        run(&mut command)
    };
    promtool("check metrics")?;
    promtool("check rules --lint-fatal dashboards/alerts.yaml")?;
    promtool("test rules dashboards/alerts.test.yaml")?;
    let rules = read_source("dashboards/alerts.yaml")?;
    ensure!(!rules.contains("runbook_url"), "dashboards/alerts.yaml cannot know where the runbooks are published");
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        for (file, mention) in [
            ("docs/alerts.md".to_owned(), format!("\n## {alert}\n")),
            ("dashboards/alerts.test.yaml".to_owned(), format!("alertname=\"{alert}\"")),
            (format!("{CHART}/values.schema.json"), format!("\"{alert}\"")),
        ] {
            ensure!(read_source(&file)?.contains(&mention), "{file} lacks {alert}");
        }
    }
    Ok(())
}

/// Checks that the dashboards and alerts use only metrics that the agent exports.
fn queries_name_real_metrics() -> Result<()> {
    let sample = read_source(SAMPLE)?;
    let mut sources: Vec<_> = dashboards::queries()?.into_iter().map(|query| (query.place, query.expression)).collect();
    sources.push(("an alert".to_owned(), read_source("dashboards/alerts.yaml")?));
    for (place, text) in sources {
        for name in words(&text).filter(|word| word.starts_with("pinwarden_")) {
            ensure!(words(&sample).any(|word| word == name), "{place} uses {name}, which the agent does not export");
        }
    }
    Ok(())
}

/// Splits `text` into identifiers.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
}
