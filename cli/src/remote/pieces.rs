//! Adapts blocking readers and writers to the streamed bodies of requests and replies.

use std::io::{self, BufWriter, PipeReader, Write};

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;
use kindling_client::{Pieces, Reply};
use tokio::sync::mpsc::{self, Sender};

const PIECE_BYTES: usize = 240 * 1024;

struct Channel(Sender<io::Result<Vec<u8>>>);

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        let sent = self.0.blocking_send(Ok(piece.into()));
        sent.map(|()| piece.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Each piece is sent as soon as it is read. The thread does not keep the program from ending.
pub fn from_stdin() -> Pieces {
    let (sender, pieces) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut input = io::BufReader::with_capacity(PIECE_BYTES, io::stdin());
        if let Err(error) = io::copy(&mut input, &mut Channel(sender.clone())) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    pieces
}

/// Makes the request, with what `write` writes as its body.
pub async fn send<T>(
    bar: ProgressBar,
    write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    request: impl AsyncFnOnce(Pieces) -> kindling_client::Result<T>,
) -> Result<T> {
    let ((sender, pieces), (failure, failed), shown) =
        (mpsc::channel(4), std::sync::mpsc::channel(), bar.clone());
    std::thread::spawn(move || {
        let mut out =
            BufWriter::with_capacity(PIECE_BYTES, shown.wrap_write(Channel(sender.clone())));
        if let Err(error) = write(&mut out).and_then(|()| Ok(out.flush()?))
            && !sender.is_closed()
        {
            let _ = failure.send(error);
            let _ = sender.blocking_send(Err(io::ErrorKind::Other.into()));
        }
    });
    let result = request(pieces).await;
    bar.finish_and_clear();
    result.map_err(|error| failed.try_recv().unwrap_or(error.into()))
}

/// Passes the reply's body to `read`. Fails if the body is incomplete.
pub async fn receive<T: Send + 'static>(
    bar: ProgressBar,
    mut reply: Reply,
    read: impl FnOnce(&mut PipeReader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (mut reader, mut writer) = io::pipe()?;
    let reading = std::thread::spawn(move || {
        let value = read(&mut reader)?;
        Ok(io::copy(&mut reader, &mut io::sink()).map(|_| value)?)
    });
    let received = async {
        while let Some(piece) = reply.piece().await?
            && writer.write_all(&piece).is_ok()
        {
            bar.inc(piece.len() as u64);
        }
        kindling_client::Result::Ok(())
    };
    let received = received.await.map_err(|error| anyhow!(error).context("the download broke off"));
    drop(writer);
    bar.finish_and_clear();
    received.and(reading.join().map_err(|_| anyhow!("its reader failed"))?)
}
