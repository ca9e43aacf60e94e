//! Unary gRPC calls over a Unix socket, as kubelet and the runtime serve them.

use std::error::Error;
use std::path::PathBuf;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};

/// Kubelet's own clients allow this much.
const ANSWER_LIMIT: usize = 16 << 20;

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

pub(crate) struct Client(Grpc<Channel>);

impl Client {
    /// Connects to a gRPC server on a Unix socket.
    pub(crate) async fn connect(socket: PathBuf) -> Result<Self, Failure> {
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        // The connector ignores the address.
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await?;
        Ok(Self(Grpc::new(channel).max_decoding_message_size(ANSWER_LIMIT)))
    }

    /// Makes one unary gRPC call, with no timeout.
    pub(crate) async fn call<Request, Answer>(
        &mut self,
        method: &'static str,
        request: Request,
    ) -> Result<Answer, Failure>
    where
        Request: prost::Message + 'static,
        Answer: prost::Message + Default + 'static,
    {
        self.0.ready().await?;
        let codec = tonic_prost::ProstCodec::<Request, Answer>::default();
        let answer = self.0.unary(tonic::Request::new(request), PathAndQuery::from_static(method), codec).await;
        Ok(answer.map_err(|status| status.message().to_owned())?.into_inner())
    }
}
