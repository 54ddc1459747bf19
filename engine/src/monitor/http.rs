//! HTTP/1.1 with one request for each connection, and a limit on all that a client can take up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::Site;

/// One more takes the place of the oldest, so that silent clients keep nobody out.
const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 32 << 10;
/// For the request and its answer together.
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(15);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const POLICY: &str = "default-src 'none'; style-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FOREIGN_HOST: &str = "this server answers for its own address only; behind a proxy that passes \
    the Host header on, set mirror.network.trusted=true\n";

pub(super) const PLAIN: &str = "text/plain; charset=utf-8";
pub(super) const HTML: &str = "text/html; charset=utf-8";

/// A status, a content type and a body.
pub(super) type Answer = (StatusCode, &'static str, String);

pub(super) async fn serve(socket: std::net::TcpListener, site: Rc<Site>) {
    let socket = match TcpListener::from_std(socket) {
        Ok(socket) => socket,
        Err(error) => return tracing::error!("cannot serve metrics.listen: {error}"),
    };
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            // There may be no descriptor left.
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() == CONNECTIONS_MAX {
            open.pop_front().inspect(JoinHandle::abort);
        }
        open.push_back(tokio::task::spawn_local(converse(stream, Rc::clone(&site))));
        // A burst must not push a connection out before it has had its turn.
        tokio::task::yield_now().await;
    }
}

async fn converse(stream: TcpStream, site: Rc<Site>) {
    let site = &*site;
    let service =
        service_fn(|request| async move { Ok::<_, Infallible>(respond(site, request).await) });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(HEAD_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), service);
    // A client's mistakes are its own business.
    let _ = tokio::time::timeout(CONNECTION_TIME_MAX, connection).await;
}

async fn respond(site: &Site, request: Request<Incoming>) -> Response<String> {
    let host = request.headers().get(header::HOST).map(header::HeaderValue::as_bytes);
    let is_foreign = host.zip(site.own_host.as_ref()).is_some_and(|(it, own)| !is_own(it, own));
    let (status, content_type, body) = match *request.method() {
        _ if is_foreign => (StatusCode::FORBIDDEN, PLAIN, FOREIGN_HOST.into()),
        Method::GET | Method::HEAD => site.get(request.uri().path()).await,
        _ => (StatusCode::METHOD_NOT_ALLOWED, PLAIN, "nothing can be changed here\n".into()),
    };
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, content_type)
        .header(header::ALLOW, "GET, HEAD")
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    response.body(body).expect("the headers are constants")
}

/// Any web site can point a name of its own at loopback, and then read what is served under that name.
fn is_own(host: &[u8], own: &str) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok()
            || ["localhost", own].iter().any(|name| name.eq_ignore_ascii_case(host))
    })
}
