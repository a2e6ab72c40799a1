//! A cluster that checks credentials: ACL 1.0 on 4.9, and 2.0 on 5.x.

use crate::Setup;

pub const ADMIN: (&str, &str) = ("administrator", "admin-secret");
pub const LIMITED: (&str, &str) = ("limited", "limited-secret");
/// The one topic that [`LIMITED`] may send to.
pub const OPEN: &str = "Open";

const PLAIN_ACL: &str = "accounts:
  - {accessKey: administrator, secretKey: admin-secret, admin: true}
  - {accessKey: limited, secretKey: limited-secret, defaultTopicPerm: DENY, defaultGroupPerm: DENY, topicPerms: ['Open=PUB']}
";

pub fn with_acl(setup: Setup) -> Setup {
    let setup = setup
        .credentials(ADMIN.0, ADMIN.1)
        .mock(|mock| mock.user(ADMIN.0, ADMIN.1).user(LIMITED.0, LIMITED.1));
    if setup.target().is_v4() {
        return setup.apache_broker(["aclEnable=true"]).apache_broker_file("plain_acl.yml", PLAIN_ACL);
    }
    setup.apache_broker([
        "authenticationEnabled=true",
        "authorizationEnabled=true",
        "authenticationMetadataProvider=org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider",
        "authorizationMetadataProvider=org.apache.rocketmq.auth.authorization.provider.LocalAuthorizationMetadataProvider",
        r#"initAuthenticationUser={"username":"administrator","password":"admin-secret"}"#,
    ])
}
