//! The native API's routes, parameters, fields and enum values, from its OpenAPI document.
//!
//! A field is named by its route and its place in the body, since no client sees a schema's name.

use serde_json::Value;

use super::Surface;
use crate::harness::Daemon;
use crate::upgrade::{call, text};

pub async fn read(daemon: &Daemon) -> Surface {
    let document = call(daemon, "GET /openapi.json", &[], Value::Null).await;
    let mut reader = Reader { document: &document, lines: Surface::new() };
    for (path, methods) in entries(&document["paths"]) {
        for (method, operation) in entries(methods) {
            reader.add_operation(&format!("api {} {path}", method.to_uppercase()), operation);
        }
    }
    reader.lines
}

struct Reader<'a> {
    document: &'a Value,
    lines: Surface,
}

impl Reader<'_> {
    fn add_operation(&mut self, route: &str, operation: &Value) {
        self.lines.insert(route.into());
        for parameter in elements(&operation["parameters"]).filter(|it| it["in"] != "path") {
            let name = format!("{route} {} {}", text(&parameter["in"]), text(&parameter["name"]));
            self.add_schema(&name, &parameter["schema"]);
            self.lines.insert(name);
        }
        self.add_body(&format!("{route} request"), &operation["requestBody"]);
        for (status, reply) in entries(&operation["responses"]) {
            // Every route's errors have the same shape.
            let is_error = !status.starts_with(['1', '2', '3']);
            let name = if is_error { "api error".into() } else { format!("{route} {status}") };
            self.add_body(&name, reply);
            self.lines.insert(name);
        }
    }

    fn add_body(&mut self, name: &str, body: &Value) {
        for (media_type, content) in entries(&body["content"]) {
            if media_type != "application/json" {
                self.lines.insert(format!("{name} as {media_type}"));
            }
            self.add_schema(&format!("{name} "), &content["schema"]);
        }
    }

    fn add_schema(&mut self, name: &str, schema: &Value) {
        if let Some(reference) = schema["$ref"].as_str() {
            self.add_schema(name, self.document.pointer(&reference[1..]).unwrap());
        }
        for part in ["allOf", "anyOf", "oneOf"].iter().flat_map(|key| elements(&schema[key])) {
            self.add_schema(name, part);
        }
        for (key, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
            if schema[key].is_object() {
                self.add_schema(&format!("{name}{suffix}"), &schema[key]);
            }
        }
        for (field, schema) in entries(&schema["properties"]) {
            self.add_schema(&format!("{name}.{field}"), schema);
            self.lines.insert(format!("{name}.{field}"));
        }
        self.lines.extend(elements(&schema["enum"]).map(|value| format!("{name} = {value}")));
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
