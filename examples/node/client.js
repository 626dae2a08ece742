// This client makes unary calls to one server. Messages are plain objects with the .proto's names.

const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const PROTO = path.join(__dirname, "../../proto/fp4serve_proto/v1/fp4serve.proto");
const CHUNK_BYTES = 1 << 20;

const definition = loader.loadSync(PROTO, { keepCase: true, longs: Number, enums: String });
const { Fp4Service } = grpc.loadPackageDefinition(definition).fp4serve.v1;

class Client {
  constructor(address, { token, credentials = grpc.credentials.createInsecure() } = {}) {
    // The default of 4 MiB is too small for results, and the server has a limit of its own.
    this.stub = new Fp4Service(address, credentials, { "grpc.max_receive_message_length": -1 });
    this.metadata = new grpc.Metadata();
    if (token) this.metadata.set("authorization", `Bearer ${token}`);
  }

  // Call any unary method: "Info", "GroupedGemm", "Moe", "ListWeights" or "DeleteWeights".
  call(method, request = {}) {
    return promisify(this.stub[method]).call(this.stub, request, this.metadata);
  }

  putWeights(name, weights) {
    return this.#upload({ name, weights: described(weights) }, bytesOf(weights));
  }

  putLayer(name, layer) {
    const roles = ["gate", "up", "down"].filter((role) => layer[role]);
    const projections = Object.fromEntries(roles.map((role) => [role, described(layer[role])]));
    const buffers = roles.flatMap((role) => bytesOf(layer[role]));
    return this.#upload({ name, layer: { ...layer, ...projections } }, buffers);
  }

  close() {
    this.stub.close();
  }

  #upload(header, buffers) {
    return new Promise((resolve, reject) => {
      const stream = this.stub.PutWeights(this.metadata, (error, reply) =>
        error ? reject(error) : resolve(reply.weights),
      );
      stream.write({ header });
      for (const buffer of buffers) {
        for (let start = 0; start < buffer.length; start += CHUNK_BYTES) {
          stream.write({ chunk: buffer.subarray(start, start + CHUNK_BYTES) });
        }
      }
      stream.end({ commit: {} });
    });
  }
}

// An upload's header has everything but the bytes, which follow it in this order.
function described({ matrices, bias }) {
  const bare = ({ dtype, shape, global_scales }) => ({ dtype, shape, global_scales });
  return { matrices: bare(matrices), bias: bias && bare(bias) };
}

function bytesOf({ matrices, bias }) {
  return [matrices.data, matrices.scales, ...(bias ? [bias.data] : [])];
}

module.exports = { Client };
