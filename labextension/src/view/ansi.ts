/** Terminal colours in a line. Other escape sequences, links among them, are dropped. */

import { element } from './dom';

const ESCAPE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

export function withoutEscapes(text: string): string {
  return text.replace(ESCAPE, '');
}

export function coloured(text: string): HTMLElement[] {
  const spans: HTMLElement[] = [];
  const style = { color: '', fontWeight: '' };
  let end = 0;
  const addUpTo = (index: number) => {
    if (index > end) {
      const span = element('span', '', {}, text.slice(end, index));
      Object.assign(span.style, style);
      spans.push(span);
    }
  };
  for (const escape of text.matchAll(ESCAPE)) {
    addUpTo(escape.index);
    end = escape.index + escape[0].length;
    const codes = escape[2] === 'm' ? escape[1].split(';').map(Number) : [];
    while (codes.length) {
      const code = codes.shift()!;
      if (code === 38 || code === 48) {
        const colour = codes.shift() === 5 ? indexed(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3).join(' ')})`;
        style.color = code === 38 ? colour : style.color;
      } else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) {
        style.color = indexed(code % 10);
      }
      if (code === 0 || code === 39) {
        style.color = '';
      }
      if (code === 0 || code === 1 || code === 22) {
        style.fontWeight = code === 1 ? 'bold' : '';
      }
    }
  }
  addUpTo(text.length);
  return spans;
}

/** One of xterm's 256 colours. Greys take the theme's own, since black and white each vanish in one theme. */
function indexed(index: number): string {
  if (index < 16 || index >= 232) {
    return `var(--monarch-ansi-${index < 16 ? index % 8 : 0}, var(--monarch-muted))`;
  }
  const levels = [36, 6, 1].map(unit => Math.floor((index - 16) / unit) % 6);
  return `rgb(${levels.map(level => level && 55 + 40 * level).join(' ')})`;
}
