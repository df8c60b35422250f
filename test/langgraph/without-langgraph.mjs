import { register } from "node:module";

register(`data:text/javascript,export function resolve(name, context, next) {
  if (name.startsWith("@langchain/")) throw new Error(name);
  return next(name, context);
}`);

const outcomes = {};
for (const name of ["coldthread", "coldthread/langgraph"]) {
  outcomes[name] = await import(name).then(
    () => "loaded",
    (error) => error.message,
  );
}
console.log(JSON.stringify(outcomes));
