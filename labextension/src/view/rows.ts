/** The rows that a filter leaves of a store, kept up to date a little at a time. */

import { NOTICE } from '../protocol';
import type { Line, LogStore } from './store';

/** `nan` and `inf` are left as words, so that a line with one stands apart from its fold. */
const NUMBER = /0x[0-9a-f]+|[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?/gi;
const PADDING = / {2,}| (?=#)/g;
const LINES_PER_CLOCK_CHECK = 512;

/** Lines of one cell and stream that differ only in their numbers. */
export interface Fold {
  key: string;
  index: number;
  lines: Line[];
  /** Each rank's line counts, also where equal ones have merged. */
  count: number;
  ranks: Map<number, number>;
}

export type Row =
  { kind: 'line' | 'member'; line: Line } | { kind: 'fold'; line: Line; fold: Fold; isUnfolded: boolean };

export class Rows {
  /** The lines that pass the filter. */
  matches: Line[] = [];
  widestText = 0;
  widestLabel = 0;
  /** The fold of each match. */
  private homes: Fold[] = [];
  private folds: Fold[] = [];
  private readonly byKey = new Map<string, Fold>();
  private nextId = 0;
  private openId = 0;
  private version = -1;

  constructor(
    readonly epoch: number,
    private readonly passes: (line: Line) => boolean,
    /** The keys of the folds that are open, or null if lines are not folded. */
    private readonly unfolded: Set<string> | null,
  ) {}

  get length(): number {
    const members = this.openFolds().reduce((sum, fold) => sum + fold.lines.length, 0);
    return this.unfolded ? this.folds.length + members : this.matches.length;
  }

  /** Returns whether it caught up before the deadline. */
  catchUp(store: LogStore, deadline: number): boolean {
    if (this.version !== store.version) {
      this.dropFrom(this.openId);
      this.dropBefore(store.firstId);
      ({ version: this.version, openId: this.openId } = store);
    }
    while (this.nextId < store.endId) {
      const line = store.lines[this.nextId++ - store.firstId];
      if (line.source.stream === NOTICE || this.passes(line)) {
        this.add(line);
      }
      if (this.nextId % LINES_PER_CLOCK_CHECK === 0 && performance.now() > deadline) {
        return false;
      }
    }
    return true;
  }

  slice(start: number, end: number): Row[] {
    if (!this.unfolded) {
      return this.matches.slice(start, end).map(line => ({ kind: 'line', line }));
    }
    const open = this.openFolds();
    const rows: Row[] = [];
    for (let index = start, last = Math.min(end, this.length); index < last; index++) {
      rows.push(this.foldedRow(index, open));
    }
    return rows;
  }

  private foldedRow(index: number, open: Fold[]): Row {
    for (const fold of open) {
      if (index <= fold.index) {
        break;
      }
      if (index <= fold.index + fold.lines.length) {
        return { kind: 'member', line: fold.lines[index - fold.index - 1] };
      }
      index -= fold.lines.length;
    }
    const fold = this.folds[index];
    const line = fold.lines.at(-1)!;
    return fold.lines.length > 1
      ? { kind: 'fold', line, fold, isUnfolded: open.includes(fold) }
      : { kind: 'line', line };
  }

  private openFolds(): Fold[] {
    const folds = [...(this.unfolded ?? [])].flatMap(key => this.byKey.get(key) ?? []);
    return folds.filter(fold => fold.lines.length > 1).sort((a, b) => a.index - b.index);
  }

  private add(line: Line): void {
    this.matches.push(line);
    this.widestText = Math.max(this.widestText, line.plain.length + line.source.origin.length);
    this.widestLabel = Math.max(this.widestLabel, line.source.label.length);
    if (this.unfolded) {
      const { stream, level, cell, origin } = line.source;
      const key = `${stream} ${level} ${cell} ${origin} ${line.plain.replace(NUMBER, '#').replace(PADDING, '')}`;
      let fold = this.byKey.get(key);
      if (!fold) {
        fold = { key, index: this.folds.length, lines: [], count: 0, ranks: new Map() };
        this.byKey.set(key, fold);
        this.folds.push(fold);
      }
      fold.lines.push(line);
      this.homes.push(fold);
      tally(fold, line, 1);
    }
  }

  private dropFrom(id: number): void {
    this.nextId = Math.min(this.nextId, id);
    while (this.matches.length && this.matches.at(-1)!.id >= id) {
      const line = this.matches.pop()!;
      const fold = this.homes.pop();
      if (fold) {
        tally(fold, line, -1);
        fold.lines.pop();
        if (!fold.lines.length) {
          this.byKey.delete(this.folds.pop()!.key); // Its only line was the newest, so it is the last fold.
        }
      }
    }
  }

  private dropBefore(id: number): void {
    this.nextId = Math.max(this.nextId, id);
    const count = countBefore(this.matches, id);
    if (!count) {
      return;
    }
    const dropped = this.matches.splice(0, count);
    const homes = this.homes.splice(0, count);
    homes.forEach((fold, index) => tally(fold, dropped[index], -1));
    for (const fold of new Set(homes)) {
      fold.lines.splice(0, countBefore(fold.lines, id));
      if (!fold.lines.length) {
        this.byKey.delete(fold.key);
      }
    }
    this.folds = this.folds.filter(fold => fold.lines.length);
    this.folds.forEach((fold, index) => (fold.index = index));
  }
}

function countBefore(lines: Line[], id: number): number {
  const index = lines.findIndex(line => line.id >= id);
  return index < 0 ? lines.length : index;
}

function tally(fold: Fold, line: Line, change: 1 | -1): void {
  fold.count += change * Math.max(1, line.source.ranks.length);
  for (const rank of line.source.ranks) {
    const count = (fold.ranks.get(rank) ?? 0) + change;
    if (count) {
      fold.ranks.set(rank, count);
    } else {
      fold.ranks.delete(rank);
    }
  }
}
