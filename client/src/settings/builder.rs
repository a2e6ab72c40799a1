/// The connection setters of every builder with a `settings` field. A macro rather than a trait,
/// so that applications need no import to call them.
macro_rules! connection_settings {
    () => {
        /// Adds name servers, as `HOST:PORT`, joined by `;` if several. Default: `NAMESRV_ADDR`.
        ///
        /// `http://HOST:PORT` means the same. A URL with a path is that of an address server, which is
        /// asked for the name servers, and needs the cargo feature `address-server`.
        ///
        /// With the cargo feature `grpc`, `grpc://HOST:PORT` is the gRPC port of a 5.x proxy, and
        /// `grpcs://HOST:PORT` is that with TLS. Only proxies are then contacted.
        pub fn name_server(mut self, addresses: impl AsRef<str>) -> Self {
            self.settings.add_name_servers(addresses.as_ref());
            self
        }

        /// Asks `source` for further name servers, at first use and before each route refresh.
        pub fn name_server_source(mut self, source: std::sync::Arc<dyn $crate::NameServerSource>) -> Self {
            self.settings.name_server_source = Some($crate::support::ByPointer(source));
            self
        }

        /// Resolves hosts with `resolver` instead of the system's, for each new connection.
        pub fn resolver(mut self, resolver: std::sync::Arc<dyn $crate::Resolver>) -> Self {
            self.settings.resolver = Some($crate::support::ByPointer(resolver));
            self
        }

        /// Connects to `actual` wherever a route says `advertised`, as for a broker in a container.
        pub fn map_address(mut self, advertised: impl Into<String>, actual: impl Into<String>) -> Self {
            self.settings.address_map.insert(advertised.into(), actual.into());
            self
        }

        /// Signs every request, for ACL 1.0 or 2.0.
        pub fn credentials(mut self, credentials: $crate::Credentials) -> Self {
            self.settings.identity = Some($crate::settings::Identity::Fixed(credentials));
            self
        }

        /// Signs every request with whatever `provider` gives at that moment.
        pub fn credentials_provider(
            mut self,
            provider: std::sync::Arc<dyn $crate::CredentialsProvider>,
        ) -> Self {
            self.settings.identity =
                Some($crate::settings::Identity::Provided($crate::support::ByPointer(provider)));
            self
        }

        /// Uses TLS to name servers and brokers.
        #[cfg(feature = "tls")]
        pub fn tls(mut self, tls: $crate::Tls) -> Self {
            self.settings.tls = Some(tls);
            self
        }

        /// Puts `namespace%` before topic and group names on the wire, as Java's `setNamespace` does.
        pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
            self.settings.namespace = $crate::model::Namespace(namespace.into());
            self
        }

        /// Names a namespace in every request and leaves names alone, as Java's `setNamespaceV2`
        /// does. Apache's own broker does not isolate by it.
        pub fn namespace_v2(mut self, namespace: impl Into<String>) -> Self {
            self.settings.namespace_v2 = namespace.into();
            self
        }

        /// Asks 5.x name servers for only the brokers in this zone.
        pub fn zone(mut self, zone: impl Into<String>) -> Self {
            self.settings.zone = zone.into();
            self
        }

        /// Uses only the brokers of this cluster, where the name servers list several. `*` is all.
        pub fn cluster(mut self, cluster: impl Into<String>) -> Self {
            self.settings.cluster = cluster.into();
            self
        }

        /// Sets how the client id starts; a unique suffix always follows. Default: the host's name.
        pub fn client_name(mut self, name: impl Into<String>) -> Self {
            self.settings.client_name = name.into();
            self
        }

        /// Writes request headers as JSON instead of in the faster binary form.
        pub fn json_headers(mut self, json: bool) -> Self {
            use liftmq_remoting::protocol::Encoding;
            self.settings.encoding = if json { Encoding::Json } else { Encoding::Binary };
            self
        }

        /// Adds a hook, which sees sends, deliveries and remote calls.
        pub fn hook(mut self, hook: std::sync::Arc<dyn $crate::Hook>) -> Self {
            self.settings.observation.hooks.add(hook);
            self
        }

        /// Writes RocketMQ's trace records, which its dashboard shows. Default: off.
        pub fn trace(mut self, on: bool) -> Self {
            self.settings.trace(on);
            self
        }

        /// Writes trace records to this topic instead of `RMQ_SYS_TRACE_TOPIC`, and turns them on.
        pub fn trace_topic(mut self, topic: impl Into<String>) -> Self {
            self.settings.observation.trace_topic = Some(topic.into());
            self
        }

        /// Makes a span of each send and delivery with OpenTelemetry's global tracer, and carries
        /// its context in the message with the global propagator. Default: off.
        #[cfg(feature = "otel")]
        pub fn opentelemetry(mut self, on: bool) -> Self {
            self.settings.observation.opentelemetry = on;
            self
        }

        /// Replaces the settings that `config` names. Fails if they are incomplete, or if a file
        /// that they name cannot be read.
        pub fn config(mut self, config: &$crate::ClientConfig) -> std::result::Result<Self, $crate::Error> {
            config.apply(&mut self.settings).map(|()| self)
        }

        /// Limits connecting, and each request other than a send or a long poll. Default: 3 s.
        pub fn request_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.request_timeout = timeout;
            self
        }

        /// Sets the time between heartbeats. Brokers drop a client after 120 s without. Default: 30 s.
        pub fn heartbeat_interval(mut self, interval: std::time::Duration) -> Self {
            self.settings.heartbeat_interval = interval;
            self
        }

        /// Sets the time between route refreshes; a failure prompts one sooner. Default: 30 s.
        pub fn route_refresh_interval(mut self, interval: std::time::Duration) -> Self {
            self.settings.route_refresh_interval = interval;
            self
        }

        /// Sets how often consumers rebalance without a broker's notice. Default: 20 s.
        pub fn rebalance_interval(mut self, interval: std::time::Duration) -> Self {
            self.settings.rebalance_interval = interval;
            self
        }
    };
}

/// [`connection_settings`], and the setters of every builder that also has a `listener` field.
macro_rules! service_settings {
    () => {
        connection_settings!();

        /// Takes all connection settings from `client`, replacing any set so far, and shares its connections.
        pub fn client(mut self, client: &$crate::Client) -> Self {
            self.settings = client.settings.clone();
            self
        }

        /// Receives background events, one at a time, instead of having them logged. It must not block.
        pub fn on_event(mut self, listener: impl Fn($crate::Event) + Send + Sync + 'static) -> Self {
            self.listener = $crate::model::Listener(Some(std::sync::Arc::new(listener)));
            self
        }
    };
}
