//! A kernel to boot: one of Debian's, fetched once, or the user's own build.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::arch::Arch;
use super::cache::{Cache, Writer};
use super::debian::Suite;
use super::modules;

/// Searched in this order: the small lists that hold the newest builds come first.
const SUITES: [&str; 6] = [
    "bookworm-security",
    "trixie-backports",
    "trixie-security",
    "bookworm-backports",
    "trixie",
    "bookworm",
];
const BUSYBOX_SUITE: &str = "bookworm";

/// A mirror can list a package that it has withdrawn. Past this many, the cause is another.
const CANDIDATES_PER_SUITE: usize = 4;

/// A kernel as the user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelSpec {
    /// The start of a Debian release: `6.12`, `6.12.48` or `6.1.0-40`.
    Debian(String),
    /// A bootable image, or the tree that it was built in.
    Own(PathBuf),
}

impl FromStr for KernelSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let version = text.trim().trim_start_matches(['v', 'V']);
        let plain = |c: char| c.is_ascii_alphanumeric() || ".+-~".contains(c);
        let dotted = version.split_once('.').is_some_and(|(major, rest)| {
            major.parse::<u32>().is_ok() && rest.starts_with(|c: char| c.is_ascii_digit())
        });
        if dotted && version.chars().all(plain) {
            Ok(Self::Debian(version.to_string()))
        } else if text.contains('/') || Path::new(text).exists() {
            Ok(Self::Own(text.into()))
        } else {
            Err("write a version such as 6.12, or the path of a kernel image")
        }
    }
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub image: PathBuf,
    /// The `lib/modules/RELEASE` directory. A kernel with its drivers built in needs none.
    pub modules: Option<PathBuf>,
    /// A static shell for the same architecture, which runs the initramfs.
    pub(super) busybox: PathBuf,
}

/// How far to look for a Debian kernel.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// Only this suite, such as `sid`.
    pub suite: Option<String>,
    /// Asks the mirror even if a matching kernel is cached.
    pub refresh: bool,
}

impl Kernel {
    /// Needs no network once the cache holds a match.
    pub fn get(spec: &KernelSpec, arch: Arch, cache: &Cache, search: &Search) -> Result<Self> {
        let (image, modules) = match spec {
            KernelSpec::Own(path) => own_build(path, arch)?,
            KernelSpec::Debian(version) => {
                let entry = debian_kernel(version, arch, cache, search)?;
                (entry.join("image"), Some(entry.join("modules")))
            }
        };
        Ok(Self { image, modules, busybox: busybox(arch, cache)? })
    }
}

fn own_build(path: &Path, arch: Arch) -> Result<(PathBuf, Option<PathBuf>)> {
    let image = if path.is_dir() { path.join(arch.image_in_tree()) } else { path.into() };
    ensure!(
        image.is_file(),
        "there is no kernel image at {}\n\
         Give the path of a built image or kernel tree, or a Debian version such as 6.12.",
        image.display()
    );
    let image = image.canonicalize()?;
    // Distributions put the image among its modules, or at boot/vmlinuz-RELEASE.
    let dir = image.parent().unwrap_or(&image);
    let name = image.file_name().unwrap_or_default().to_string_lossy();
    let release = name.split_once('-').map_or("", |(_, release)| release);
    let beside = ["", "modules"].map(|below| dir.join(below));
    let installed = ["../lib/modules", "../usr/lib/modules"].map(|up| dir.join(up).join(release));
    let modules = beside.into_iter().chain(installed).find(|dir| modules::is_indexed(dir));
    Ok((image, modules))
}

fn debian_kernel(version: &str, arch: Arch, cache: &Cache, search: &Search) -> Result<PathBuf> {
    let cached = || {
        let entries = fs::read_dir(cache.dir(arch)).ok().filter(|_| !search.refresh)?;
        let names: Vec<_> =
            entries.filter_map(|e| e.ok()?.file_name().into_string().ok()).collect();
        let releases = matching(names.iter().map(String::as_str), version, arch);
        releases.first().map(|release| cache.dir(arch).join(release))
    };
    if let Some(entry) = cached() {
        return Ok(entry);
    }
    let writer = cache.writer(arch)?;
    // Another lab may have fetched it while this one waited.
    cached().map_or_else(|| fetch(version, arch, &writer, search), Ok)
}

fn fetch(version: &str, arch: Arch, writer: &Writer, search: &Search) -> Result<PathBuf> {
    let suites = search.suite.as_deref().map_or(SUITES.to_vec(), |suite| vec![suite]);
    let mut offered = BTreeSet::new();
    let mut failure = None;
    tracing::info!("looking for Debian's Linux {version} for {arch}");
    for name in suites {
        let listed = Suite::update(name, arch, &writer.dir)
            .and_then(|suite| Ok((suite.names_starting("linux-")?, suite)));
        let (packages, suite) = match listed {
            Ok(listed) => listed,
            Err(error) => {
                failure.get_or_insert(error);
                continue;
            }
        };
        let releases = || packages.iter().filter_map(|name| name.strip_prefix("linux-image-"));
        offered.extend(matching(releases(), "", arch).into_iter().filter_map(series));
        for release in matching(releases(), version, arch).iter().take(CANDIDATES_PER_SUITE) {
            // From 6.19 the image package is empty, and depends on the other three.
            let parts = ["image", "binary", "modules", "base"];
            let mut parts = parts.map(|part| format!("linux-{part}-{release}")).to_vec();
            parts.retain(|part| packages.contains(part));
            let entry = writer.publish(release, |dir| {
                tracing::info!("fetching Linux {release} from {name}");
                unpack_kernel(&suite, &parts, release, dir)
            });
            match entry {
                Ok(entry) => return Ok(entry),
                Err(error) => failure = Some(error),
            }
        }
    }
    if let Some(error) = failure {
        return Err(error.context(format!("cannot fetch Linux {version} for {arch}")));
    }
    let offered: Vec<_> = offered.iter().map(|(major, minor)| format!("{major}.{minor}")).collect();
    bail!(
        "Debian has no Linux {version} for {arch}; it has {}\n\
         Choose one of those, name another suite with --suite, or give the path of your own build.",
        if offered.is_empty() { "none".into() } else { offered.join(", ") }
    )
}

/// Leaves `image`, `config` and `modules/` in `dir`, wherever the packages had them.
fn unpack_kernel(suite: &Suite, packages: &[String], release: &str, dir: &Path) -> Result<()> {
    let root = dir.join("root");
    fs::create_dir(&root)?;
    suite.unpack(packages, &root)?;
    let modules = dir.join("modules");
    let take = |places: &[PathBuf], to: &Path| {
        let real = |place: &&PathBuf| place.symlink_metadata().is_ok_and(|it| !it.is_symlink());
        let found = places.iter().find(real);
        let found = found.with_context(|| format!("{} is missing", places[0].display()))?;
        anyhow::Ok(fs::rename(found, to)?)
    };
    let trees = ["usr/lib/modules", "lib/modules"].map(|tree| root.join(tree).join(release));
    take(&trees, &modules)?;
    let places = |name: &str| [modules.join(name), root.join(format!("boot/{name}-{release}"))];
    take(&[places("vmlinuz"), places("vmlinux")].concat(), &dir.join("image"))?;
    take(&places("config"), &dir.join("config"))?;
    fs::remove_dir_all(root)?;
    modules::prune_and_index(&modules, release)
}

fn busybox(arch: Arch, cache: &Cache) -> Result<PathBuf> {
    let program = cache.dir(arch).join("busybox/bin/busybox");
    if !program.exists() {
        let writer = cache.writer(arch)?;
        let fetch = |dir: &Path| {
            Suite::update(BUSYBOX_SUITE, arch, &writer.dir)?.unpack(&["busybox-static".into()], dir)
        };
        writer.publish("busybox", fetch).context("cannot fetch the lab's shell")?;
    }
    Ok(program)
}

/// The plain (not cloud, real-time or debug) releases that start with `version`, best first.
fn matching<'a>(
    releases: impl Iterator<Item = &'a str>,
    version: &str,
    arch: Arch,
) -> Vec<&'a str> {
    let rank = |release: &'a str| {
        let rest = release.strip_prefix(version)?;
        // 6.1 is not 6.12.
        if !version.is_empty() && rest.starts_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let (preference, number) =
            arch.flavours().iter().enumerate().find_map(|(i, flavour)| {
                Some((i, release.strip_suffix(flavour)?.strip_suffix('-')?))
            })?;
        let numeric = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
        let plain = number.split('-').all(|part| numeric(part) || part.starts_with("rc"));
        plain.then(|| (preference, std::cmp::Reverse(numbers(number)), release))
    };
    let ranked: BTreeSet<_> = releases.filter_map(rank).collect();
    ranked.into_iter().map(|(.., release)| release).collect()
}

fn numbers(release: &str) -> Vec<u32> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

fn series(release: &str) -> Option<(u32, u32)> {
    numbers(release).first_chunk().map(|&[major, minor]| (major, minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_matches_its_own_series_newest_first() {
        let listed = [
            "6.1.0-9-amd64",
            "6.1.0-40-amd64",
            "6.1.0-41-cloud-amd64",
            "6.1.0-41-rt-amd64",
            "6.1.0-41-amd64-dbg",
            "6.12.48+deb13-amd64",
            "amd64",
        ];
        let found = |version| matching(listed.into_iter(), version, Arch::Amd64);
        assert_eq!(found("6.1"), ["6.1.0-40-amd64", "6.1.0-9-amd64"]);
        assert_eq!(found("6.12"), ["6.12.48+deb13-amd64"]);
        assert_eq!(found("6.1.0-9-amd64"), ["6.1.0-9-amd64"]);
        assert!(found("6.12.4").is_empty());
    }

    #[test]
    fn power_prefers_64_kib_pages() {
        let listed = ["6.12.9+deb13-powerpc64le", "6.12.8+deb13-powerpc64le-64k"];
        assert_eq!(matching(listed.into_iter(), "6.12", Arch::Ppc64el)[0], listed[1]);
    }

    #[test]
    fn a_kernel_is_a_version_or_a_path() {
        assert_eq!("v6.12".parse(), Ok(KernelSpec::Debian("6.12".into())));
        assert_eq!("./6.12".parse(), Ok(KernelSpec::Own("./6.12".into())));
        assert!("latest".parse::<KernelSpec>().is_err());
    }
}
