// An operator's long-lived process. It calls the built library, which its argument names, for each message it is sent.
// It is JavaScript so that it starts quickly after each kill.
const library = await import(process.argv[2]);
const log = (fields, message) => console.error(message, JSON.stringify(fields));
const context = library.createContext(library.loadSettings(), { log: { info() {}, warn: log, error: log } });

async function call({ name, args, author }) {
  const result = await library[name]({ ...context, author }, ...args);
  if (!result?.[Symbol.asyncIterator]) return result;
  const items = [];
  for await (const item of result) items.push(item);
  return items;
}

process.on("message", (order) =>
  call(order).then(
    (value) => process.send({ id: order.id, value }),
    ({ code, message, stack }) =>
      process.send({ id: order.id, error: { code, message: code ? message : (stack ?? message) } }),
  ),
);
process.on("disconnect", () => process.exit());
console.error("Operator ready");
