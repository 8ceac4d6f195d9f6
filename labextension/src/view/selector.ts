/**
 * The grammar of monarch/runtime/selector.py, which a test holds this to.
 * It is here too since a filter cannot ask a kernel that is busy.
 */

import type { Sizes } from '../protocol';

const NUMBER = /[0-9]{1,18}/y;
const DIMENSION = /([\p{L}_][\p{L}\p{N}_]*)\s*=/uy;
const OPENING = /(?:ranks\s*)?\(|\[/iy;

export class SelectorError extends Error {}

/** The shortest selector for ranks that are in order, such as `0-3,6`. */
export function labelOf(ranks: readonly number[]): string {
  const runs: string[] = [];
  for (let first = 0, last = 0; first < ranks.length; first = ++last) {
    while (ranks[last + 1] === ranks[last] + 1) {
      last++;
    }
    runs.push(first === last ? `${ranks[first]}` : `${ranks[first]}-${ranks[last]}`);
  }
  return runs.join(',');
}

export function nameRanks(ranks: readonly number[]): string {
  return `rank${ranks.length === 1 ? '' : 's'} ${labelOf(ranks)}`;
}

export function inOrder(ranks: Iterable<number>): number[] {
  return [...ranks].sort((a, b) => a - b);
}

export function resolve(text: string, sizes: Sizes): number[] {
  return new Parser(text, sizes).selector();
}

class Parser {
  private position = 0;

  constructor(
    private readonly text: string,
    private readonly sizes: Sizes,
  ) {
    this.match(/\s*/y);
  }

  selector(): number[] {
    const opening = this.match(OPENING);
    const total = this.sizes.reduce((product, [, size]) => product * size, 1);
    const ranks = this.peek(DIMENSION) ? this.dimensions() : this.items('rank ', total, true);
    this.close(opening);
    if (this.position < this.text.length) {
      this.fail(`Unexpected "${this.text[this.position]}"`);
    }
    return ranks;
  }

  private dimensions(): number[] {
    const chosen = new Map<string, number[]>();
    do {
      const typed = (this.match(DIMENSION) ?? this.fail('Expected a dimension'))[1];
      const alike = this.sizes.filter(([label]) => label.toLowerCase() === typed.toLowerCase());
      const found = alike.length === 1 ? alike[0] : alike.find(([label]) => label === typed);
      if (!found || chosen.has(found[0])) {
        throw new SelectorError(found ? `${typed} is selected twice.` : `There is no dimension "${typed}".`);
      }
      const opening = this.match(OPENING);
      chosen.set(found[0], this.items(`${found[0]}=`, found[1], opening !== null));
      this.close(opening);
    } while (this.match(/,/y));
    let ranks = [0];
    for (const [label, size] of this.sizes) {
      const indices = chosen.get(label) ?? [...Array(size).keys()];
      ranks = ranks.flatMap(outer => indices.map(index => outer * size + index));
    }
    return ranks;
  }

  private items(noun: string, size: number, isList: boolean): number[] {
    const chosen = new Set<number>();
    let count = 0;
    let hasSlice = false;
    do {
      const [start, stop, step, isSlice] = this.item(size);
      if (stop <= start) {
        throw new SelectorError('This range is empty.');
      }
      const last = start + Math.floor((stop - 1 - start) / step) * step;
      if (last >= size) {
        throw new SelectorError(`There is no ${noun}${last}: the last is ${noun}${size - 1}.`);
      }
      for (let index = start; index <= last; index += step) {
        chosen.add(index);
      }
      count++;
      hasSlice ||= isSlice;
    } while (isList && this.match(/,/y));
    if (hasSlice && count > 1) {
      throw new SelectorError('A list cannot hold a slice. Write its ranks as in 0-3,6.');
    }
    return inOrder(chosen);
  }

  private item(size: number): [start: number, stop: number, step: number, isSlice: boolean] {
    const first = this.number();
    if (this.match(/:/y)) {
      const start = first ?? 0;
      const stop = this.number() ?? Math.max(size, start + 1);
      const step = (this.match(/:/y) && this.number()) ?? 1;
      if (step === 0) {
        throw new SelectorError('A step cannot be 0.');
      }
      return [start, stop, step, true];
    }
    const start = first ?? this.fail('Expected a rank');
    const last = this.match(/-/y) ? (this.number() ?? this.fail('Expected the last rank of the range')) : start;
    return [start, last + 1, 1, false];
  }

  private number(): number | null {
    const digits = this.match(NUMBER);
    return digits && Number(digits[0]);
  }

  private close(opening: RegExpExecArray | null): void {
    const isSquare = opening?.[0] === '[';
    if (opening && !this.match(isSquare ? /\]/y : /\)/y)) {
      this.fail(`Expected "${isSquare ? ']' : ')'}"`);
    }
  }

  private peek(pattern: RegExp): RegExpExecArray | null {
    pattern.lastIndex = this.position;
    return pattern.exec(this.text);
  }

  private match(pattern: RegExp): RegExpExecArray | null {
    const found = this.peek(pattern);
    if (found) {
      this.position = this.text.length - this.text.slice(pattern.lastIndex).trimStart().length;
    }
    return found;
  }

  private fail(problem: string): never {
    throw new SelectorError(
      `${problem} at character ${this.position + 1}. Selectors look like 2, 0-3,6, 0:8:2 or hosts=1, gpus=(0,2).`,
    );
  }
}
