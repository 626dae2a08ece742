// These functions convert between nested arrays of numbers and Tensor messages.

const E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
const E2M1_SIGN = 8;
const E4M3_ONE = 0x38;
const BLOCK = 16;

const shapeOf = (values) => (Array.isArray(values) ? [values.length, ...shapeOf(values[0])] : []);

function encode(dtype, width, values, write) {
  const flat = values.flat(Infinity);
  const data = Buffer.alloc(flat.length * width);
  flat.forEach((value, index) => write(data, value, index * width));
  return { dtype, shape: shapeOf(values), data };
}

function int32(values) {
  return encode("DTYPE_INT32", 4, values, (data, value, at) => data.writeInt32LE(value, at));
}

function float32(values) {
  return encode("DTYPE_FLOAT32", 4, values, (data, value, at) => data.writeFloatLE(value, at));
}

// This keeps the upper half of each float32, so it rounds toward zero.
function bfloat16(values) {
  const wide = Buffer.alloc(4);
  return encode("DTYPE_BFLOAT16", 2, values, (data, value, at) => {
    wide.writeFloatLE(value);
    wide.copy(data, at, 2);
  });
}

// The values must be exact in e2m1. A checkpoint's codes and scales can be sent as they are.
function nvfp4(values, globalScale = 1) {
  const codes = values.flat(Infinity).map((value) => {
    const index = E2M1.indexOf(Math.abs(value));
    if (index < 0) throw new RangeError(`e2m1 does not hold ${value}`);
    return value < 0 ? index | E2M1_SIGN : index;
  });
  const data = Buffer.alloc(codes.length / 2).map((_, i) => codes[2 * i] | (codes[2 * i + 1] << 4));
  const scales = Buffer.alloc(codes.length / BLOCK, E4M3_ONE);
  const shape = shapeOf(values);
  return { dtype: "DTYPE_NVFP4", shape, data, scales, global_scales: [globalScale] };
}

// The result must be float32.
function rowsOf({ shape: [rows, columns], data }) {
  return Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) => data.readFloatLE(4 * (row * columns + column))),
  );
}

module.exports = { bfloat16, float32, int32, nvfp4, rowsOf };
