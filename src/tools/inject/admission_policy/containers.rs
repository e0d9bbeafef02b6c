//! The CEL variable `containers`, through which a policy finds containers and ports by name, wherever they stand.

use super::cel::{self, literal};
use crate::tools::manifest::{PortRef, handler_port_pointers};

pub(super) const ALL: &str = "variables.containers";

/// The names and expressions of the variables. Each item of `containers` has:
///
/// - `name`, `spec`, and `path`, its JSON pointer;
/// - `ports`, `env`, and `words`, which are its command and then its arguments;
/// - `texts`, which are those words and the values of its variables;
/// - `portUses`, the port that each probe and lifecycle hook refers to, by pointer.
pub(super) fn variables() -> Vec<(String, String)> {
    let locate = |field: &str| {
        let item = format!(r#"{{"path": dyn("/spec/{field}/" + string(i)), "spec": dyn(c)}}"#);
        format!("object.spec.?{field}.orValue([]).transformList(i, c, {item})")
    };
    let uses: Vec<_> =
        handler_port_pointers().map(|at| format!(r#"    ?"{at}": c.spec{}"#, at.replace('/', ".?"))).collect();
    let containers = format!(
        r#"variables.located.map(c, {{
  "name": c.spec.name,
  "spec": c.spec,
  "path": c.path,
  "ports": dyn(c.spec.?ports.orValue([])),
  "env": dyn(c.spec.?env.orValue([])),
  "words": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([])),
  "texts": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([]) + c.spec.?env.orValue([]).map(e, e.?value.orValue(""))),
  "portUses": dyn({{
{}
  }})
}})"#,
        uses.join(",\n")
    );
    let located = format!("{} +\n{}", locate("containers"), locate("initContainers"));
    vec![("located".to_owned(), located), ("containers".to_owned(), containers)]
}

/// Whether the port `p` of a container is the one that `port` refers to.
pub(super) fn is_port(port: PortRef<'_>) -> String {
    match port {
        PortRef::Name(name) => format!(r#"p.?name.orValue("") == {}"#, literal(name)),
        PortRef::Number(number) => format!(r#"p.containerPort == {number} && p.protocol == "TCP""#),
    }
}

/// Whether any container has a port `p` for which the condition holds.
pub(super) fn any_port(condition: &str) -> String {
    format!("{ALL}.exists(c, c.ports.exists(p, {condition}))")
}

/// The pointer to a field of a container's port `i`.
pub(super) fn port_field(container: &str, field: &str) -> String {
    format!(r#"{container}.path + "/ports/" + string(i) + "/{field}""#)
}

/// Gives a port another name or number, in whichever probes and hooks the container has by then.
pub(super) fn change_port(container: &str, from: PortRef<'_>, to: PortRef<'_>) -> [String; 2] {
    let field = if to.name().is_some() { "name" } else { "containerPort" };
    let (in_ports, in_uses) = (port_field(container, field), format!("{container}.path + at"));
    let [in_ports, in_uses] = [in_ports, in_uses].map(|path| cel::replace(&path, &literal(to)));
    [
        format!("{container}.ports.transformList(i, p, {},\n  {in_ports})", is_port(from)),
        format!("{container}.portUses.transformList(at, port, port == {},\n  {in_uses})", literal(from)),
    ]
}
