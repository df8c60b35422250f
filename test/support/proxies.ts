import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { type AddressInfo, connect, type Server, type Socket } from "node:net";
import { join } from "node:path";
import tls from "node:tls";
import { run } from "../../src/cli/demo/processes.js";
import { onCleanup } from "./cleanup.js";
import { temporaryFolder } from "./stores.js";

/** Listens on loopback until the test ends. Returns `127.0.0.1:port`. */
export async function listen(server: Server) {
  const sockets: Socket[] = [];
  server.on("connection", (socket) => sockets.push(socket.on("error", () => {})));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onCleanup(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** The files of a self-signed certificate for 127.0.0.1. */
export async function certificate() {
  const folder = temporaryFolder();
  const files = { cert: join(folder, "cert.pem"), key: join(folder, "key.pem") };
  const key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", files.key];
  const names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"];
  await run("openssl", ["req", "-x509", "-out", files.cert, ...key, ...names]);
  return files;
}

function relay(one: Socket, port: string) {
  const other = connect(Number(port), "127.0.0.1").on("error", () => one.destroy());
  one.on("error", () => {}).on("close", () => other.destroy());
  one.pipe(other).pipe(one);
}

/** The https:// address of a plain server on loopback. */
export async function withTls(url: string, files: { cert: string; key: string }) {
  const options = { cert: readFileSync(files.cert), key: readFileSync(files.key) };
  return `https://${await listen(tls.createServer(options, (socket) => relay(socket, new URL(url).port)))}`;
}

/** What `HTTPS_PROXY` names. It reaches only loopback, and wants the password that is in its `url`. */
export async function startForwardProxy() {
  const proxy = { url: "", asked: [] as string[], refuseWith: undefined as number | "silence" | undefined };
  const refusal = ({ method, url = "", headers }: http.IncomingMessage) => {
    proxy.asked.push(`${method} ${url}`);
    return headers["proxy-authorization"] === `Basic ${btoa("me:p@ss")}` ? proxy.refuseWith : 407;
  };
  const server = http.createServer((request, response) => {
    const status = refusal(request);
    if (status) return status === "silence" || response.writeHead(status).end();
    const { port, pathname, search } = new URL(request.url ?? "");
    const options = {
      host: "127.0.0.1",
      port,
      path: pathname + search,
      method: request.method,
      headers: request.headers,
    };
    const onward = http.request(options, (real) => real.pipe(response.writeHead(real.statusCode ?? 502, real.headers)));
    return request.pipe(onward.on("error", () => response.destroy()));
  });
  server.on("connect", (request, socket: Socket) => {
    const status = refusal(request);
    if (status === "silence") return;
    socket.write(`HTTP/1.1 ${status ?? 200} Whatever\r\ncontent-length: 0\r\n\r\n`);
    if (!status) relay(socket, request.url?.split(":")[1] ?? "");
  });
  proxy.url = `http://me:p%40ss@${await listen(server)}`;
  return proxy;
}
