const COLOURS = ["#9aa5b1", "#2563eb", "#7aa7ff", "#cbd2d9"];
const [WIDTH, LEFT, RIGHT, BAR, GAP] = [720, 190, 60, 18, 18];

/** Horizontal bars in seconds: a group for each workload, and a bar for each way of archiving it. */
export function barChart(title: string, groups: Record<string, Record<string, number>>): string {
  const longest = Math.max(...Object.values(groups).flatMap(Object.values));
  const shapes = [`<text x="12" y="24" font-weight="bold">${title}</text>`];
  let y = 44;
  for (const [name, bars] of Object.entries(groups)) {
    shapes.push(`<text x="12" y="${y + 13}" font-weight="bold">${name}</text>`);
    for (const [index, [label, seconds]] of Object.entries(bars).entries()) {
      const width = Math.round((seconds / longest) * (WIDTH - LEFT - RIGHT));
      shapes.push(
        `<text x="${LEFT - 8}" y="${y + 13}" text-anchor="end">${label}</text>`,
        `<rect x="${LEFT}" y="${y + 2}" width="${width}" height="${BAR - 4}" fill="${COLOURS[index]}"/>`,
        `<text x="${LEFT + width + 6}" y="${y + 13}">${seconds.toFixed(1)} s</text>`,
      );
      y += BAR;
    }
    y += GAP;
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${y}" font-family="sans-serif" font-size="13" fill="#1f2933">`,
    `<title>${title}</title><rect width="100%" height="100%" fill="#fff"/>`,
    ...shapes,
    "</svg>\n",
  ].join("\n");
}
