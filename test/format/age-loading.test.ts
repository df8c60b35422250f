import { expect, test, vi } from "vitest";

const library = vi.hoisted(() => ({ loaded: false }));
vi.mock("age-encryption", (importOriginal) => {
  library.loaded = true;
  return importOriginal();
});

test("the age library, which is slow to load, is loaded only once a key is set", async () => {
  const { keyringOf } = await import("../../src/format/age.js");
  await import("../../src/format/archive.js");
  await keyringOf({});
  expect(library.loaded).toBe(false);

  await expect(keyringOf({ ageIdentityFile: "/no/such/file" })).rejects.toMatchObject({ code: "key" });
  expect(library.loaded).toBe(true);
});
