//! Apache's admin tool.

use crate::{Cluster, Process};

impl Cluster {
    /// Runs `mqadmin` on this cluster, and returns its stdout and then its stderr.
    ///
    /// A call takes seconds, and can exit 0 after a failure, so assert on the text.
    pub async fn mqadmin(&self, arguments: &[&str]) -> String {
        let home = tempfile::tempdir().expect("there is a scratch folder");
        if let Some((key, secret)) = &self.access().credentials {
            let conf = home.path().join("conf");
            std::fs::create_dir(&conf).unwrap();
            std::fs::write(conf.join("tools.yml"), format!("accessKey: {key}\nsecretKey: {secret}\n"))
                .unwrap();
        }
        let mut command = Process::script("mqadmin");
        command.arg(self.target().version()).args(arguments);
        command.env("NAMESRV_ADDR", self.name_server()).env("ROCKETMQ_HOME", home.path());
        let output = command.output().await.expect("mqadmin runs");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "mqadmin {arguments:?} failed:\n{text}");
        text
    }
}
