// A TLS server for HTTP/2 and HTTP/1.1. It takes the file of its key and certificate, and prints its port.
const { createHash } = require("crypto");
const { readFileSync } = require("fs");
const { createSecureServer } = require("http2");
const { Readable } = require("stream");

const pem = readFileSync(process.argv[2]);
const megabyte = Buffer.alloc(1 << 20, "pinfold ");

function answer(request, response) {
  const [, action, count] = request.url.split("/");
  if (action === "megabytes") {
    Readable.from(Array(Number(count)).fill(megabyte)).pipe(response);
    return;
  }
  const hash = createHash("sha256");
  const signed = request.headers.authorization === `Bearer ${process.env.TOKEN}`;
  request.on("data", (piece) => hash.update(piece));
  request.on("end", () => response.end(`${request.httpVersion} ${signed} ${hash.digest("hex")}\n`));
}

const server = createSecureServer({ key: pem, cert: pem, allowHTTP1: true }, answer);
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
