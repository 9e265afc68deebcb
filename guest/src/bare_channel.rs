//! The guest's end of [`kindling_wire::bare_channel`].

use std::fs::File;
use std::io::{Read, Write};

use anyhow::Result;
use kindling_wire::bare_channel::MIB;

use crate::{boot, channel};

/// Returns only with an error.
pub fn serve() -> Result<()> {
    boot::load_drivers()?;
    let mut stream = File::from(channel::open_blocking()?);
    let (mut buffer, mut mib) = (vec![0; MIB], [0]);
    loop {
        stream.read_exact(&mut mib)?;
        (0..mib[0]).try_for_each(|_| stream.read_exact(&mut buffer))?;
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])?;
        (0..mib[0]).try_for_each(|_| stream.write_all(&buffer))?;
    }
}
