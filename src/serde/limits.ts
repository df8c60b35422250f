const MIB = 1024 * 1024;

export const MAX_DEPTH = 200;
/** For one stored value, before decoding. */
export const MAX_ENCODED_BYTES = 64 * MIB;
/** For one value in memory: a single stored byte can be a whole empty object. */
export const MAX_DECODED_BYTES = 128 * MIB;

/** Ends the decoding of one value, which is then shown as unreadable. */
export class DecodeFailure extends Error {
  constructor(readonly reason: "malformed" | "too-deep" | "too-large") {
    super(reason);
  }
}
