// node example.js [HOST:PORT]
// This uploads two experts, as a weight set and as a layer, and calls each with three tokens.

const { Client } = require("./client");
const { bfloat16, float32, int32, nvfp4, rowsOf } = require("./tensors");

const SIZE = 16;
const line = (valueAt) => Array.from({ length: SIZE }, (_, index) => valueAt(index));

// Expert 0 doubles a row. Expert 1 negates it, and moves it one place to the left.
const experts = [
  line((n) => line((k) => (k === n ? 4 : 0))),
  line((n) => line((k) => (k === (n + 1) % SIZE ? -2 : 0))),
];
const weights = { matrices: nvfp4(experts, 0.5) };
const x = bfloat16([1, 2, 3].map((token) => line((k) => (token * (k - 8)) / 8)));

async function main(client) {
  await client.putWeights("example.weights", weights);
  const { results } = await client.call("GroupedGemm", {
    problems: [
      { a: x, group_sizes: [2, 1], weights_name: "example.weights", out_dtype: "DTYPE_FLOAT32" },
    ],
  });
  console.log("GroupedGemm", JSON.stringify(rowsOf(results[0].out)));

  const layer = { gate: weights, up: weights, down: weights, activation: "swiglu" };
  await client.putLayer("example.layer", layer);
  const { result } = await client.call("Moe", {
    layer: "example.layer",
    x,
    topk_ids: int32([[0, 1], [1, 0], [1, -1]]),
    topk_weights: float32([[0.75, 0.25], [0.5, 0.5], [1, 0]]),
    out_dtype: "DTYPE_FLOAT32",
  });
  console.log("Moe", JSON.stringify(rowsOf(result.out)));

  for (const name of ["example.weights", "example.layer"]) {
    await client.call("DeleteWeights", { name });
  }
}

const client = new Client(process.argv[2] ?? "127.0.0.1:50051");
main(client)
  .catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  })
  .finally(() => client.close());
