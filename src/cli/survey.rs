//! `writegate survey`.

use std::io::{self, Write};

use serde_json::json;

use super::{
    cluster::{ClusterOptions, DefaultNamespaces, Format},
    inject::default_settings,
};
use crate::{BoxError, fleet};

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// How to print the advice
    #[arg(long, short, value_enum, value_name = "FORMAT", default_value_t = Format::Text)]
    output: Format,

    #[command(flatten)]
    cluster: ClusterOptions,
}

pub(super) async fn run(options: Options) -> Result<(), BoxError> {
    let cluster = options.cluster.cluster(DefaultNamespaces::All)?;
    let circumstances =
        fleet::Circumstances { injection: default_settings(), kubectl: options.cluster.kubectl()? };
    let survey = fleet::survey(&cluster, &circumstances, |step| eprintln!("{step}...")).await?;
    match options.output {
        Format::Text => write!(io::stdout(), "{survey}")?,
        Format::Json => writeln!(io::stdout(), "{:#}", json!(survey))?,
    }
    Ok(())
}
