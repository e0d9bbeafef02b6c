//! The embedded type table, against the apiservers that it is compiled from.

use super::plane::{Plane, assets};
use crate::support::{repository, wait_for};

#[test]
#[ignore = "needs NEWEST_ASSETS and OLDEST_ASSETS, as .ci/run sets them"]
fn the_type_table_is_current() {
    let table = failopen::harness::type_table(&documents("NEWEST_ASSETS"), &documents("OLDEST_ASSETS")).unwrap();
    let path = repository("src/verdict/types/table.txt");
    if super::updates_fixtures() {
        std::fs::write(&path, &table).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == table, "the table is out of date: see docs/development.md");
}

fn documents(variable: &str) -> Vec<String> {
    let plane = Plane::start_from(
        &assets(variable),
        &["--runtime-config=api/all=true", "--feature-gates=AllAlpha=true,AllBeta=true"],
    );
    // The aggregator fills the index in after it is ready.
    let index = wait_for("the OpenAPI index", || {
        let index = plane.get("/openapi/v3").json()["paths"].as_object().cloned()?;
        ["apis/apiextensions.k8s.io/v1", "apis/apiregistration.k8s.io/v1", "api/v1"]
            .iter()
            .all(|path| index.contains_key(*path))
            .then_some(index)
    });
    let versions =
        index.keys().filter(|path| *path == "api/v1" || (path.starts_with("apis/") && path.matches('/').count() == 2));
    versions.map(|path| plane.get(&format!("/openapi/v3/{path}")).text()).collect()
}
