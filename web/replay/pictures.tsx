import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { picturesOf, type TranscriptEntry } from "../../src/replay/describe-message.js";

/** The stored pictures that an entry describes. A click enlarges one. */
export function Pictures({ entry }: { entry: TranscriptEntry }): JSX.Element | null {
  const pictures = useMemo(() => picturesOf(entry), [entry]);
  const [enlarged, setEnlarged] = useState<number>();
  if (pictures.length === 0) return null;
  return (
    <div class="pictures">
      {pictures.map(({ url, description }, index) => (
        <button
          key={index}
          type="button"
          aria-expanded={index === enlarged}
          onClick={() => setEnlarged(index === enlarged ? undefined : index)}
        >
          <img src={url} alt={printable(description)} loading="lazy" decoding="async" />
        </button>
      ))}
    </div>
  );
}
