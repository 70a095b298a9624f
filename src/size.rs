//! Sizes in bytes, as people type them.

/// Parses `4096`, `4k`, `4MiB`, `4 mb` or `1.5G`, for clap. Every unit is a power of 1024.
pub fn parse(text: &str) -> Result<u64, String> {
    let binary = parse_size::Config::new().with_binary();
    binary.parse_size(text.trim()).map_err(|error| match error {
        parse_size::Error::PosOverflow => "the size does not fit in 64 bits".to_owned(),
        _ => "expected a number of bytes with an optional unit, such as 4096, 64k, 4MiB or 1.5G"
            .to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn every_spelling_is_binary() {
        for text in ["4194304", "4096k", "4M", "4MiB", "4 mb", " 4m\r"] {
            assert_eq!(parse(text), Ok(4 << 20), "{text}");
        }
        assert_eq!(parse("0"), Ok(0));
        assert_eq!(parse("1.5G"), Ok(3 << 29));
    }

    #[test]
    fn errors_name_the_cause() {
        for text in ["", "M", "-1", "4X", "1,5G", "1.2.3", "four"] {
            assert!(parse(text).unwrap_err().contains("such as"), "{text}");
        }
        assert!(parse("99999999999T").unwrap_err().contains("64 bits"));
    }
}
