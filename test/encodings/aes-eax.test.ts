import { expect, test } from "vitest";
import { decryptEax } from "../../src/encodings/decoder.js";

// From the appendix of "The EAX Mode of Operation": message, key, nonce, header, ciphertext with its tag.
const VECTORS = [
  " 233952DEE4D5ED5F9B9C6D6FF80FF478 62EC67F9C3A4A407FCB2A8C49031A8B3 6BFB914FD07EAE6B E037830E8389F27B025A2D6527E79D01",
  "F7FB 91945D3F4DCBEE0BF45EF52255F095A4 BECAF043B0A23D843194BA972C66DEBD FA3BFD4806EB53FA 19DD5C4C9331049D0BDAB0277408F67967E5",
  "1A47CB4933 01F74AD64077F2E704C0F60ADA3DD523 70C3DB4F0D26368400A10ED05D2BFF5E 234A3463C1264AC6 D851D5BAE03A59F238A23E39199DC9266626C40F80",
  "1BDA122BCE8A8DBAF1877D962B8592DD2D56 5FFF20CAFAB119CA2FC73549E20F5B0D DDE59B97D722156D4D9AFF2BC7559826 54B9F04E6A09189A 2EC47B2C4954A489AFC7BA4897EDCDAE8CC33B60450599BD02C96382902AEF7F832A",
  "CA40D7446E545FFAED3BD12A740A659FFBBB3CEAB7 8395FCF1E95BEBD697BD010BC766AAC3 22E7ADD93CFC6393C57EC0B3C17D6B44 126735FCC320D25A CB8920F87A6C75CFF39627B56E3ED197C552D295A7CFC46AFC253B4652B1AF3795B124AB6E",
];

test.each(VECTORS.map((line, index) => [index, line]))("opens vector %i, and nothing with a changed bit", (_, line) => {
  const [message, key, nonce, header, sealed] = line.split(" ").map((hex) => Buffer.from(hex, "hex"));
  const open = () => decryptEax(key, { nonce, header, ciphertext: sealed.subarray(0, -16), tag: sealed.subarray(-16) });
  expect(open()).toEqual(message);
  for (const part of [key, nonce, header, sealed]) {
    for (let at = 0; at < part.length; at++) {
      part[at] ^= 1;
      expect(open()).toBeNull();
      part[at] ^= 1;
    }
  }
});

// Computed with PyCryptodome, which Python's EncryptedSerializer uses.
test.each([
  [16, 16, "225b1501922cbc2907b7866c9e1c248d", "4b9fcd5caa1c7340"],
  [65552, 24, "55e08b46612cdee331619bb4395ebdeb", "53c2eed1c9aa3ce7"],
  [200001, 32, "a3230dbea94978046332f394bcbea6e8", "4384472f747f1fe8"],
])("opens %i bytes with a key of %i", (length, keyLength, tag, ending) => {
  const sealed = { nonce: Buffer.alloc(16, "n"), tag: Buffer.from(tag, "hex"), ciphertext: Buffer.alloc(length, "c") };
  expect(decryptEax(Buffer.alloc(keyLength, "k"), sealed)?.subarray(-8).toString("hex")).toBe(ending);
});
