// Follows a fleet from Node, with nothing but the .proto file.
//
//   npm install @grpc/grpc-js @grpc/proto-loader
//   node examples/watch.js 127.0.0.1:7380 prod

const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const [address, scope = ""] = process.argv.slice(2);
const proto = path.join(__dirname, "../proto/rollbook/v1/discovery.proto");
const { Discovery } = grpc.loadPackageDefinition(loadSync(proto, { defaults: true, enums: String, longs: String })).rollbook.v1;
const client = new Discovery(address, grpc.credentials.createInsecure());
const workers = new Map();

function follow() {
  let parts = [];
  const stream = client.Watch({ scope });
  stream.on("data", (update) => {
    parts.push(update);
    if (update.more) return;
    if (update.snapshot) workers.clear();
    for (const part of parts) {
      for (const name of [...part.removed, ...part.excluded.map((each) => each.name)]) workers.delete(name);
      for (const worker of part.workers) workers.set(worker.name, worker);
    }
    parts = [];
    const taints = new Set([...workers.values()].flatMap((worker) => worker.taints));
    console.log(`${update.status} ${workers.size} workers, taints [${[...taints].sort()}]`);
  });
  // The last view is kept while the server is away.
  stream.on("error", () => setTimeout(follow, 1000));
}

follow();
