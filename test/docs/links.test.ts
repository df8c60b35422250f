import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";

const pages = [".", "docs"].flatMap((folder) =>
  readdirSync(folder)
    .filter((name) => name.endsWith(".md"))
    .map((name) => join(folder, name)),
);

const proseOf = (page: string) => readFileSync(page, "utf8").replace(/^ *```[\s\S]*?^ *```/gm, "");

/** As GitHub makes them, with a number after a heading that repeats. */
function anchorsOf(page: string) {
  const slugs = [...proseOf(page).matchAll(/^#+ (.+)$/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\p{L}\p{N} _-]/gu, "")
      .replaceAll(" ", "-"),
  );
  return slugs.map((slug, at) => {
    const earlier = slugs.slice(0, at).filter((other) => other === slug).length;
    return earlier ? `${slug}-${earlier}` : slug;
  });
}

function brokenLinks(page: string, text: string) {
  const links = [...text.replace(/`[^`\n]*`/g, "").matchAll(/\]\((?![a-z]+:)([^)\s]+)\)/g)].map(([, link]) => link);
  return links.filter((link) => {
    const [path, anchor] = link.split("#");
    const target = path ? join(dirname(page), path) : page;
    return !existsSync(target) || (anchor !== undefined && !anchorsOf(target).includes(anchor));
  });
}

test.each(pages)("every relative link in %s resolves", (page) => {
  expect(brokenLinks(page, proseOf(page))).toEqual([]);
});

test("a missing page or heading would be noticed", () => {
  const text = "[a](gone.md) [b](format.md#gone) [c](#gone) [d](format.md#limits) [e](https://example.com/gone)";
  expect(brokenLinks("docs/design.md", text)).toEqual(["gone.md", "format.md#gone", "#gone"]);
});

test("the files that the design page and the contributors' guide name exist", () => {
  const text = proseOf("docs/design.md") + proseOf("CONTRIBUTING.md");
  const paths = text.match(/(?<=`)(?:[\w/.-]+\.(?:tsx?|py)|(?:src|test|web|workers)\/[\w/]*)(?=`)/g);
  expect(paths?.length).toBeGreaterThan(25);
  expect(paths?.filter((path) => !existsSync(path))).toEqual([]);
});

test("the pages that code and configuration point to exist", () => {
  const files = ["src", "workers", "web", "config", "python/coldthread"].flatMap((folder) =>
    readdirSync(folder, { recursive: true, encoding: "utf8" })
      .filter((name) => /\.(tsx?|py|yaml|service)$/.test(name))
      .map((name) => join(folder, name)),
  );
  const named = files.flatMap((file) => readFileSync(file, "utf8").match(/\bdocs\/[\w-]+\.md/g) ?? []);
  expect(named.length).toBeGreaterThan(10);
  expect(named.filter((page) => !existsSync(page))).toEqual([]);
});
