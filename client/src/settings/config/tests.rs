use serde_json::json;

use super::*;

fn from_env(variables: &[(&str, &str)]) -> Result<ClientConfig> {
    ClientConfig::from_variables(|name| {
        variables.iter().find(|(other, _)| *other == name).map(|(_, value)| value.into())
    })
}

fn applied(configs: &[ClientConfig]) -> Result<Settings> {
    let mut settings = Settings::default();
    configs.iter().try_for_each(|config| config.apply(&mut settings))?;
    Ok(settings)
}

fn from_json(value: serde_json::Value) -> ClientConfig {
    serde_json::from_value(value).unwrap()
}

#[test]
fn a_file_and_the_environment_give_the_same_settings() {
    let file = from_json(json!({
        "name_servers": ["a:1", "b:2"], "address_map": { "c:3": "d:4" },
        "access_key": "app", "secret_key": "hush", "session_token": "brief",
        "namespace": "eu", "namespace_v2": "us", "zone": "east", "cluster": "main", "client_name": "web",
        "json_headers": true, "trace": true,
        "request_timeout": "1s 500ms", "heartbeat_interval": "2s",
        "route_refresh_interval": "3s", "rebalance_interval": "1m",
    }));
    let environment = from_env(&[
        ("NAMESRV_ADDR", "a:1;b:2"),
        ("ROCKETMQ_ADDRESS_MAP", "c:3=d:4"),
        ("ROCKETMQ_ACCESS_KEY", "app"),
        ("ROCKETMQ_SECRET_KEY", "hush"),
        ("ROCKETMQ_SESSION_TOKEN", "brief"),
        ("ROCKETMQ_NAMESPACE", "eu"),
        ("ROCKETMQ_NAMESPACE_V2", "us"),
        ("ROCKETMQ_ZONE", "east"),
        ("ROCKETMQ_ZONE_MODE", "true"),
        ("ROCKETMQ_CLUSTER", "main"),
        ("ROCKETMQ_CLIENT_NAME", "web"),
        ("ROCKETMQ_JSON_HEADERS", "1"),
        ("ROCKETMQ_TRACE", "TRUE"),
        ("ROCKETMQ_REQUEST_TIMEOUT", "1500ms"),
        ("ROCKETMQ_HEARTBEAT_INTERVAL", "2s"),
        ("ROCKETMQ_ROUTE_REFRESH_INTERVAL", "3s"),
        ("ROCKETMQ_REBALANCE_INTERVAL", "60s"),
    ]);
    let built = crate::Client::builder()
        .name_server("a:1;b:2")
        .map_address("c:3", "d:4")
        .credentials(Credentials::new("app", "hush").session_token("brief"))
        .namespace("eu")
        .namespace_v2("us")
        .zone("east")
        .cluster("main")
        .client_name("web")
        .json_headers(true)
        .trace(true)
        .request_timeout(Duration::from_millis(1500))
        .heartbeat_interval(Duration::from_secs(2))
        .route_refresh_interval(Duration::from_secs(3))
        .rebalance_interval(Duration::from_secs(60));
    let expected = Settings { owner: 0, ..built.build().unwrap().settings };
    assert_eq!(applied(&[file]).unwrap(), expected);
    assert_eq!(applied(&[environment.unwrap()]).unwrap(), expected);
}

#[test]
fn a_later_config_replaces_only_what_it_names() {
    let file = from_json(json!({ "name_servers": "a:1;b:2", "namespace": "eu" }));
    let environment =
        from_env(&[("NAMESRV_ADDR", "c:3"), ("ROCKETMQ_NAMESPACE", ""), ("ROCKETMQ_ZONE", "east")]);
    let settings = applied(&[file, environment.unwrap()]).unwrap();
    assert_eq!(
        (settings.name_servers, &*settings.namespace.0, &*settings.zone),
        (vec!["c:3".into()], "eu", "")
    );
}

#[test]
fn secrets_are_never_shown() {
    let config = from_json(json!({ "access_key": "app", "secret_key": "hush", "session_token": "brief" }));
    let shown = format!("{config:?} {:?}", applied(std::slice::from_ref(&config)));
    assert!(shown.contains("app") && !shown.contains("hush") && !shown.contains("brief"), "{shown}");

    let error = serde_json::from_str::<ClientConfig>(r#"{"secret_key": 4711}"#).unwrap_err().to_string();
    assert!(error.contains("must be a string") && !error.contains("4711"), "{error}");
    let pasted = json!({ "tls_certificate_file": "-----BEGIN hush", "tls_key_file": "-----BEGIN hush" });
    let key = from_json(json!({ "tls_key_file": "-----BEGIN hush" }));
    assert!(!format!("{key:?}").contains("hush"));
    assert!(!applied(&[from_json(pasted)]).unwrap_err().to_string().contains("hush"));
}

#[test]
fn mistakes_are_named() {
    let error = serde_json::from_value::<ClientConfig>(json!({ "namesrv": "a:1" })).unwrap_err();
    assert!(error.to_string().contains("unknown field `namesrv`"), "{error}");
    for (name, value, cause) in [
        ("ROCKETMQ_REQUEST_TIMEOUT", "3", "a time with a unit"),
        ("ROCKETMQ_TLS", "maybe", "true or false"),
        ("ROCKETMQ_ADDRESS_MAP", "a:1", "ADVERTISED=ACTUAL"),
        ("ROCKETMQ_ACCESS_KEY", "app", "both `access_key` and `secret_key`"),
        (
            "ROCKETMQ_TLS_CA_FILE",
            "missing.pem",
            if cfg!(feature = "tls") { "missing.pem" } else { "feature" },
        ),
    ] {
        let error = from_env(&[(name, value)]).and_then(|config| applied(&[config])).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[cfg(feature = "tls")]
#[test]
fn a_pem_file_may_have_a_byte_order_mark_or_be_utf_16() {
    let (plain, file) = ("-----BEGIN X-----\r\nAAAA\r\n", tempfile::NamedTempFile::new().unwrap());
    let marked = format!("\u{feff}{plain}");
    let utf_16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    for saved in [marked.clone().into_bytes(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)] {
        std::fs::write(&file, saved).unwrap();
        assert_eq!(read_pem("tls_ca_file", file.path()).unwrap(), plain.as_bytes());
    }
}
