//! The name of a place in a program's code, the same in every run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A module's file name and a link-time address in it, spelled `tsort+0x90c9`.
///
/// An allocation site is named by its call's return address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Site {
    pub module: String,
    pub address: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a site: expected MODULE+0xADDRESS, such as tsort+0x90c9")]
pub struct BadSite(String);

impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}+{:#x}", self.module, self.address)
    }
}

impl FromStr for Site {
    type Err = BadSite;

    fn from_str(text: &str) -> Result<Self, BadSite> {
        let parse = || {
            // The last `+`, because module names have their own: libstdc++.so.6.
            let (path, address) = text.rsplit_once('+')?;
            let module = path.trim().rsplit('/').next()?.to_owned();
            let address = address.trim().to_ascii_lowercase();
            let address = u64::from_str_radix(address.strip_prefix("0x")?, 16).ok()?;
            (!module.is_empty()).then_some(Site { module, address })
        };
        parse().ok_or_else(|| BadSite(text.to_owned()))
    }
}

impl From<Site> for String {
    fn from(site: Site) -> String {
        site.to_string()
    }
}

impl TryFrom<String> for Site {
    type Error = BadSite;

    fn try_from(text: String) -> Result<Self, BadSite> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::Site;

    #[test]
    fn reads_sites_as_people_type_them() {
        for text in [
            "libstdc++.so.6+0xa9c",
            " /usr/lib/libstdc++.so.6 + 0X0A9C\r",
        ] {
            assert_eq!(
                text.parse::<Site>().unwrap().to_string(),
                "libstdc++.so.6+0xa9c"
            );
        }
    }

    #[test]
    fn refuses_what_is_ambiguous() {
        for text in ["tsort", "tsort+100", "+0x10", "tsort+0x"] {
            assert!(text.parse::<Site>().is_err(), "{text}");
        }
    }
}
