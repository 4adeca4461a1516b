//! Finds the Valkey that a URL names: a server, the primary that Sentinels watch, or a Cluster.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};

use crate::config::FleetConfig;

const CONNECT_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn open(config: &FleetConfig) -> RedisResult<Self> {
        let mut last_error = (ErrorKind::InvalidClientConfig, "the URL names no host").into();
        for host in &config.url.hosts {
            match Self::through(host, config).await {
                Ok(connection) => return Ok(connection),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    async fn through(host: &(String, u16), config: &FleetConfig) -> RedisResult<Self> {
        let url = &config.url;
        let mut login = RedisConnectionInfo::default().set_db(url.database);
        login = url.username.iter().fold(login, RedisConnectionInfo::set_username);
        login = url.password.iter().fold(login, RedisConnectionInfo::set_password);
        if let Some(name) = &url.sentinel_primary {
            let sentinels_login =
                config.sentinel_password.iter().fold(Default::default(), RedisConnectionInfo::set_password);
            let mut sentinel = dial(address(host, sentinels_login, config)?, config).await?;
            let asked = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).clone();
            let primary: Option<(String, u16)> = asked.query_async(&mut sentinel).await?;
            let primary = primary.ok_or((ErrorKind::InvalidClientConfig, "Sentinel knows no primary of that name"))?;
            // If Sentinel is behind, the first batch finds the server read-only.
            return dial(address(&primary, login, config)?, config).await.map(Self::Server);
        }
        let address = address(host, login, config)?;
        let mut server = dial(address.clone(), config).await?;
        let info: String = redis::cmd("INFO").arg("cluster").query_async(&mut server).await?;
        if !info.contains("cluster_enabled:1") {
            return Ok(Self::Server(server));
        }
        // The client's own retries could overtake later batches. After a failure we reconnect, and send them all again in order.
        let cluster = ClusterClientBuilder::new([address]).retries(0).connection_timeout(CONNECT_WITHIN);
        let cluster = certificates(config).into_iter().fold(cluster.tcp_settings(tcp()), ClusterClientBuilder::certs);
        cluster.build()?.get_async_connection().await.map(Self::Cluster)
    }

    pub async fn run<T: FromRedisValue>(self, command: Cmd) -> RedisResult<T> {
        match self {
            Self::Server(mut connection) => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }
}

fn address(host: &(String, u16), login: RedisConnectionInfo, config: &FleetConfig) -> RedisResult<ConnectionInfo> {
    let (host, port) = host.clone();
    let address = if config.url.tls {
        ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
    } else {
        ConnectionAddr::Tcp(host, port)
    };
    Ok(address.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp()))
}

async fn dial(address: ConnectionInfo, config: &FleetConfig) -> RedisResult<MultiplexedConnection> {
    let client = match certificates(config) {
        Some(certificates) => Client::build_with_tls(address, certificates)?,
        None => Client::open(address)?,
    };
    let timeout = CONNECT_WITHIN.max(4 * config.timeout);
    let settings =
        AsyncConnectionConfig::new().set_connection_timeout(Some(timeout)).set_response_timeout(Some(2 * timeout));
    client.get_multiplexed_async_connection_with_config(&settings).await
}

fn certificates(config: &FleetConfig) -> Option<TlsCertificates> {
    let roots = config.ca.clone().filter(|_| config.url.tls)?;
    Some(TlsCertificates { client_tls: None, root_cert: Some(roots) })
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}
