/** A patch, which turns the weights that a device holds into another version's: a count, spans, and their bytes. */

/** Return a copy of `old` with the spans written over it, or undefined if they do not fit. Check its hash. */
export function patched(old: Uint8Array, patch: Uint8Array): Uint8Array | undefined {
  const view = new DataView(patch.buffer, patch.byteOffset, patch.length);
  const numberAt = (index: number) => Number(view.getBigUint64(8 * index, true));
  const count = patch.length >= 8 ? numberAt(0) : Infinity;
  if (8 + 16 * count > patch.length) return undefined;
  const bytes = new Uint8Array(old);
  for (let span = 0, offset = 8 + 16 * count; span < count; span++) {
    const [start, stop] = [numberAt(1 + 2 * span), numberAt(2 + 2 * span)];
    if (start > stop || stop > old.length) return undefined;
    bytes.set(patch.subarray(offset, offset + stop - start), start);
    offset += stop - start;
  }
  return bytes;
}
