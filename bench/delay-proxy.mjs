// Passes TCP on to a loopback port, and holds back what the client sends, as the distance to a region would.
// usage: node delay-proxy.mjs PORT MILLISECONDS   (prints its own port)
import net from "node:net";

const [port, delay] = process.argv.slice(2).map(Number);
const proxy = net.createServer({ noDelay: true }, (client) => {
  const server = net.connect({ host: "127.0.0.1", port, noDelay: true });
  const close = () => [client, server].map((socket) => socket.destroy());
  client.on("data", (chunk) => setTimeout(() => server.write(chunk), delay));
  server.pipe(client);
  client.on("error", close).on("close", close);
  server.on("error", close);
});
proxy.listen(0, "127.0.0.1", () => console.log(proxy.address().port));
