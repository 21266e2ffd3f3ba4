// The digest of a JSON value, as docs/events.md specifies it.

import { blake2b } from "./blake2b.mjs";

function tagged(tag, number, ...parts) {
  const head = Buffer.alloc(5, tag);
  head.writeInt32LE(number, 1);
  return Buffer.concat([head, ...parts]);
}

function integer(value) {
  if (value >= -(2n ** 31n) && value < 2n ** 31n) return tagged("i", Number(value));
  const digits = [];
  for (let rest = value < 0n ? -value : value; rest > 0n; rest >>= 15n) {
    digits.push(Number(rest & 0xffn), Number((rest >> 8n) & 0x7fn));
  }
  return tagged("l", (value < 0n ? -digits.length : digits.length) / 2, Buffer.from(digits));
}

function number(value) {
  if (!Number.isFinite(value)) throw new TypeError(`${value} is not a JSON value`);
  if (Number.isInteger(value)) {
    // By its shortest decimal form: 1e23 is a one and 23 zeros, whatever double stands for it.
    const [mantissa, exponent] = value.toExponential().split("e");
    const [whole, fraction = ""] = mantissa.split(".");
    return integer(BigInt(whole + fraction.padEnd(Number(exponent), "0")));
  }
  const bytes = Buffer.alloc(9, "g");
  bytes.writeDoubleLE(value, 1);
  return bytes;
}

export function canonical(value) {
  if (value === null) return Buffer.from("N");
  if (typeof value === "boolean") return Buffer.from(value ? "T" : "F");
  if (typeof value === "number") return number(value);
  if (typeof value === "bigint") return integer(value);
  if (typeof value === "string") return tagged("u", Buffer.byteLength(value), Buffer.from(value));
  if (Array.isArray(value)) return tagged("[", value.length, Buffer.concat(value.map(canonical)));
  if (Object.getPrototypeOf(value ?? 0) !== Object.prototype) {
    throw new TypeError("not a JSON value: digest what JSON.parse gives back for it");
  }
  const keys = Object.keys(value).sort((a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b)));
  return tagged("(", 3, ...["map", keys, keys.map((key) => value[key])].map(canonical));
}

export function digester(secret) {
  const key = blake2b(Buffer.from(secret), 32);
  return (value) => blake2b(canonical(value), 16, key, "value").toString("hex");
}
