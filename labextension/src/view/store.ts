/** The newest lines of a log. */

import { type Batch, type Block, NOTICE } from '../protocol';
import { withoutEscapes } from './ansi';
import { labelOf } from './selector';

const MOST_LINES = 200_000;
const MOST_CHARACTERS = 30_000_000;
/** Trimming moves every line, so it is done in large steps. */
const KEPT_SHARE = 0.9;

/** What the lines of a block have in common. */
export interface Source {
  time: number;
  stream: number;
  level: number;
  cell: number;
  origin: string;
  ranks: number[];
  label: string;
}

export interface Line {
  /** Its position among all the lines since the store was last cleared. */
  id: number;
  source: Source;
  text: string;
  /** Without colours. */
  plain: string;
}

export class LogStore {
  lines: Line[] = [];
  firstId = 0;
  /** The lines from this id on are replaced by the next batch. */
  openId = 0;
  /** Counts the times that the store was cleared. */
  epoch = 0;
  /** Counts every change. */
  version = 0;
  /** Whether the log has lines that are not here. */
  isPartial = false;
  private characters = 0;
  private expected = 0;

  get endId(): number {
    return this.firstId + this.lines.length;
  }

  /** Returns false if batches were lost before this one. */
  add(batch: Batch): boolean {
    const isNext = batch.number === 0 || batch.number === this.expected;
    if (batch.number === 0) {
      this.clear();
    } else if (isNext) {
      this.forget(this.lines.splice(Math.max(0, this.openId - this.firstId)));
    } else {
      const text = 'Some lines did not arrive here. They are loaded again as soon as the kernel is free.';
      this.append([Date.now() / 1000, NOTICE, 0, 0, '', [], text]);
    }
    batch.settled.forEach(block => this.append(block));
    this.openId = this.endId;
    batch.open.forEach(block => this.append(block));
    this.isPartial ||= batch.isPartial;
    this.expected = batch.number + 1;
    this.version++;
    this.trim();
    return isNext;
  }

  clear(): void {
    Object.assign(this, new LogStore(), { epoch: this.epoch + 1, version: this.version + 1 });
  }

  /** A copy that later batches leave alone. */
  frozen(): LogStore {
    return Object.assign(new LogStore(), this, { lines: this.lines.slice() });
  }

  private append([time, stream, level, cell, origin, ranks, texts]: Block): void {
    const source = { time, stream, level, cell, origin, ranks, label: labelOf(ranks) };
    const hasEscapes = texts.includes('\x1b');
    for (const text of texts.split('\n')) {
      this.lines.push({ id: this.endId, source, text, plain: hasEscapes ? withoutEscapes(text) : text });
      this.characters += text.length;
    }
  }

  private trim(): void {
    if (this.lines.length <= MOST_LINES && this.characters <= MOST_CHARACTERS) {
      return;
    }
    let count = 0;
    while (this.lines.length - count > KEPT_SHARE * MOST_LINES || this.characters > KEPT_SHARE * MOST_CHARACTERS) {
      this.characters -= this.lines[count++].text.length;
    }
    this.lines = this.lines.slice(count);
    this.firstId += count;
    this.isPartial = true;
  }

  private forget(lines: Line[]): void {
    this.characters -= lines.reduce((sum, line) => sum + line.text.length, 0);
  }
}
