//! Lists objects a page at a time, as kubectl does, so that the API server never holds a large cluster's in one answer.

use std::fmt::Debug;

use kube::api::{Api, ListParams};
use serde::de::DeserializeOwned;

const PAGE_SIZE: u32 = 500;

/// Lists Kubernetes objects a page at a time.
pub async fn list_all<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    selection: ListParams,
) -> kube::Result<Vec<K>> {
    let (mut all, mut next) = (Vec::new(), selection.limit(PAGE_SIZE));
    loop {
        let page = api.list(&next).await?;
        all.extend(page.items);
        next.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if next.continue_token.is_none() {
            return Ok(all);
        }
    }
}
