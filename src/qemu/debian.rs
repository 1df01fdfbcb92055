//! Fetching Debian packages without installing them.
//!
//! apt does the work, signatures and proxy settings included, in a state directory of its own.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::arch::Arch;
use super::tool;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";
const DEFAULT_SECURITY_MIRROR: &str = "http://deb.debian.org/debian-security";

/// One suite's package list for one architecture, freshly downloaded.
pub struct Suite {
    state: PathBuf,
}

impl Suite {
    pub fn update(name: &str, arch: Arch, below: &Path) -> Result<Self> {
        ensure!(
            Path::new(KEYRING).exists(),
            "Debian's signing keys are missing from {KEYRING}\n\
             Install the debian-archive-keyring package."
        );
        let state = below.join("apt").join(name);
        fs::create_dir_all(state.join("lists/partial"))?;
        let options = format!("arch={arch} signed-by={KEYRING} target=Packages");
        let source = format!("deb [{options}] {} {name} main\n", mirror(name)?);
        fs::write(state.join("sources.list"), source)?;
        // `#clear` drops the hooks that other packages hang on the system's own updates.
        let config = format!(
            "#clear APT::Update;\n\
             APT::Update::Error-Mode any;\n\
             APT::Architecture {arch};\n\
             #clear APT::Architectures;\n\
             APT::Architectures {{ {arch}; }};\n"
        );
        fs::write(state.join("apt.conf"), config)?;
        let suite = Self { state };
        tool::output(suite.apt("apt-get").arg("update"), "apt")
            .with_context(|| format!("cannot list Debian's {name}"))?;
        Ok(suite)
    }

    pub fn names_starting(&self, prefix: &str) -> Result<Vec<String>> {
        let names = tool::output(self.apt("apt-cache").args(["pkgnames", prefix]), "apt")?;
        Ok(String::from_utf8_lossy(&names).lines().map(String::from).collect())
    }

    /// Downloads `packages` and unpacks them all into `dir`.
    pub fn unpack(&self, packages: &[String], dir: &Path) -> Result<()> {
        let downloads = dir.join("downloads");
        fs::create_dir(&downloads)?;
        let mut download = self.apt("apt-get");
        tool::output(download.arg("download").args(packages).current_dir(&downloads), "apt")?;
        for deb in fs::read_dir(&downloads)? {
            tool::output(Command::new("dpkg-deb").arg("-x").arg(deb?.path()).arg(dir), "dpkg")?;
        }
        Ok(fs::remove_dir_all(downloads)?)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-qq").arg("-c").arg(self.state.join("apt.conf"));
        for (option, value) in [
            ("Dir::Etc::SourceList=", self.state.join("sources.list")),
            ("Dir::Etc::SourceParts=", "-".into()),
            ("Dir::Etc::Preferences=", "-".into()),
            ("Dir::Etc::PreferencesParts=", "-".into()),
            ("Dir::State::Lists=", self.state.join("lists")),
            ("Dir::State::status=", "/dev/null".into()),
            ("Dir::Cache=", self.state.clone()),
        ] {
            let mut setting = OsString::from(option);
            setting.push(value);
            command.arg("-o").arg(setting);
        }
        command
    }
}

/// The mirror that the system uses for such a suite, or Debian's own.
fn mirror(suite: &str) -> Result<String> {
    let mut list = Command::new("apt-get");
    list.args(["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]);
    let sources = tool::output(&mut list, "apt")?;
    Ok(mirror_among(&String::from_utf8_lossy(&sources), suite).to_string())
}

/// Third parties also publish under `/debian` with Debian's suite names, but only Debian's own
/// archives have `-updates` and `-security` suites.
fn mirror_among<'a>(sources: &'a str, suite: &str) -> &'a str {
    let (suffix, path, default) = match suite.ends_with("-security") {
        true => ("-security", "/debian-security", DEFAULT_SECURITY_MIRROR),
        false => ("-updates", "/debian", DEFAULT_MIRROR),
    };
    let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
    sources
        .find(|(suite, uri)| suite.ends_with(suffix) && uri.trim_end_matches('/').ends_with(path))
        .map_or(default, |(_, uri)| uri)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_mirror_is_used_and_other_archives_are_not() {
        let debian = "bookworm https://vendor.example/debian/\n\
                      bookworm-updates http://near.example/debian/\n\
                      bookworm-security http://near.example/debian-security/\n";
        assert_eq!(mirror_among(debian, "trixie-backports"), "http://near.example/debian/");
        assert_eq!(mirror_among(debian, "trixie-security"), "http://near.example/debian-security/");
        let ubuntu = "noble-updates http://near.example/ubuntu/\n";
        assert_eq!(mirror_among(ubuntu, "bookworm"), DEFAULT_MIRROR);
    }
}
