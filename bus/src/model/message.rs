use serde::Serialize;
use serde::de::DeserializeOwned;

/// A type that travels on the bus, as JSON.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct VmStarted {
///     id: u32,
///     zone: String,
/// }
///
/// impl liftmq_bus::Message for VmStarted {
///     const NAME: &str = "VmStarted";
///
///     fn label(&self) -> Option<&str> {
///         Some(&self.zone)
///     }
/// }
/// ```
pub trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// What all nodes know the type by: 1 to 64 ASCII letters, digits and `_ . -`.
    const NAME: &'static str;

    /// Has jobs and publications with the same key handled one at a time, in the order sent.
    ///
    /// ```
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct ResizeDisk {
    ///     vm: u32,
    /// }
    ///
    /// impl liftmq_bus::Message for ResizeDisk {
    ///     const NAME: &str = "ResizeDisk";
    ///     const ORDER_KEY: Option<fn(&Self) -> String> = Some(|job| job.vm.to_string());
    /// }
    /// ```
    const ORDER_KEY: Option<fn(&Self) -> String> = None;

    /// For a publication, what a subscriber can [filter](crate::SubscriptionSettings::label) it by. It has the
    /// same limits as a name.
    fn label(&self) -> Option<&str> {
        None
    }
}

/// A message that a [`Service`](crate::Service) handles.
pub trait Request: Message {
    /// What the handler answers with; `()` if nothing.
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}
