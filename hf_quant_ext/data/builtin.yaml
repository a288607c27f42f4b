# The built-in calibration text. A language model wrote it for this project, and it is not a source of facts.
# An entry is a text, or the turns of a chat. The default reads only the start, so kinds must alternate.
- |
  The Danube rises in the Black Forest and flows about 2,850 km to the Black Sea, passing through ten countries and four capitals. Under the Romans it marked the empire's northern frontier, and several forts along its banks later grew into cities. Navigation was hazardous until the 1890s, when engineers blasted a channel through the Iron Gates. During the Second World War most of its bridges were destroyed, although many had been rebuilt by 1955. The delta, which was declared a reserve in 1991, supports more than 300 species of birds.
- |
  def merge_intervals(spans, gap=0):
      """Join ranges that overlap, or lie within `gap` of each other."""
      if gap < 0:
          raise ValueError("gap must be non-negative, got %r" % (gap,))
      result = []
      for start, end in sorted(spans, key=lambda s: s[0]):
          # extend the previous range instead of adding a new one
          if result and start <= result[-1][1] + gap:
              result[-1][1] = max(result[-1][1], end)
          else:
              result.append([start, end])
      return [tuple(item) for item in result]
- - My sourdough keeps coming out dense and gummy. What am I doing wrong?
  - |
    The most likely cause is under-fermentation. Here are three things to check:

    1. **Starter strength:** it should double within 6 hours of feeding.
    2. **Temperature:** below 20°C, the first rise can take twice as long.
    3. **Cooling:** slicing a warm loaf makes the crumb sticky.

    If you tell me your schedule, I can help you adjust it!
- |
  The band's third album was recorded over six weeks in a converted chapel near Glasgow and released on 14 March 1997. Critics praised its sparse production, but one reviewer called the lyrics "oddly weightless". It debuted at number 12 in the United Kingdom and was certified gold the following year. After the drummer left, citing exhaustion, the remaining members cancelled their North American tour and sued their former manager for unpaid royalties.
- |
  Let f(x) = x^3 - 6x + 2. Since f(0) = 2 > 0 and f(1) = -3 < 0, there is a root in (0, 1). Newton's method gives $x_{n+1} = x_n - \frac{f(x_n)}{3x_n^2 - 6}$, so x_1 = 0.3333 and x_2 ≈ 0.3399. Hence the error is roughly squared at each step.
- |
  She had not meant to stay. But the rain came sideways off the harbour, the last bus was gone, and the old man behind the counter was already pouring two cups. "You'll be wanting the room upstairs," he said. "I never asked for a room." "No," he agreed, "nobody does." Somewhere above them a door closed softly, and she felt, for the first time in months, something like curiosity.
- |
  static int read_header(FILE *fp, struct header *out) {
      uint8_t buf[16];
      if (fread(buf, 1, sizeof(buf), fp) != sizeof(buf))
          return -EIO; /* short read */
      out->length = (buf[4] << 8) | buf[5];
      return memcmp(buf, MAGIC, 4) == 0 ? 0 : -EINVAL;
  }
- |
  Le marché ouvre chaque samedi dès sept heures, même lorsqu'il pleut. Die Stadt hat beschlossen, die alte Brücke nicht abzureißen. Mañana vamos a visitar a mis abuelos en el pueblo. 今天天气很好，我们去公园散步吧。Вчера поезд опоздал на час.
- |
  Shares of regional lenders fell 4.2% on Tuesday after the central bank signaled that interest rates would stay high through next summer. "We are not declaring victory," the governor told reporters. Analysts had expected a cut, and opposition lawmakers accused the government of ignoring families who are struggling with rent, child care and grocery bills.
- - Write a JavaScript function that retries a failed request, and explain it briefly.
  - |
    ```js
    async function retry(url, attempts = 3) {
      for (let i = 0; i < attempts; i++) {
        const res = await fetch(url).catch(() => null);
        if (res?.ok) return res.json();
      }
      throw new Error(`Failed: ${url}`);
    }
    ```
    It returns as soon as one attempt succeeds. You could also add a delay between tries.
- |
  Mitochondria generate most of a cell's ATP by oxidative phosphorylation. Electrons from NADH pass along a chain of protein complexes, which pump protons across the inner membrane. In a randomized trial of 412 patients (mean age 63 years), the inhibitor reduced muscle fatigue compared with placebo (p = 0.03), whereas mortality did not differ significantly between groups.
- |
  | Region | Units | Revenue | Change |
  |---|---|---|---|
  | North | 1,284 | $96,300 | +7.5% |
  | South | 907 | $61,850 | -2.1% |

  {"id": 5821, "status": "shipped", "tags": ["fragile", "eu"], "updated": "2021-08-30T17:45:09Z"}
- |
  By the spring of 1643 the garrison had dwindled to fewer than 400 men. The earl, who had inherited the castle from his uncle, refused two offers of surrender before a relief column was defeated at the river crossing. He was taken prisoner, tried for treason and exiled to France, where he died without an heir. Historians disagree about his motives; the only contemporary account was written by a hostile bishop, and the ruins were not excavated until the twentieth century.
- |
  import os
  from collections import defaultdict

  class Registry(object):
      def __init__(self, root=None, **kwargs):
          super().__init__()
          self._root = root or os.getcwd()
          self._handlers = defaultdict(list)

      def dispatch(self, event, *args):
          try:
              return [h(*args) for h in self._handlers[event.name]]
          except (KeyError, AttributeError) as err:
              logger.warning('cannot handle %s: %s', event, err)
              return None
- |
  honestly didn't expect much for $30 but these headphones are pretty great lol. Battery lasts all week, the case feels kinda cheap tho. Anyone else having trouble pairing them w/ an iPhone?? EDIT: nvm, fixed it. thanks guys :)
- - A train covers 180 miles in 2.5 hours. How far does it go in 40 minutes?
  - First, find the speed, which is 180 / 2.5 = 72 miles per hour. Then 40 minutes is 2/3 of an hour, so the distance is 72 × 2/3 = 48. The answer is 48 miles.
  - Thanks. Can you say that in Spanish?
  - Of course! El tren recorre 48 millas en cuarenta minutos.
- |
  The visitors led 2–0 at half-time, but a red card in the 58th minute changed the match. Their captain, playing his final season after eleven years at the club, scored an own goal and then missed a penalty. The defeat left them seventh in the league, nine points behind Liverpool, and the coach resigned three days later. A television documentary about the campaign won two awards and was watched by 6.3 million viewers.
- |
  The Tenant shall not assign, sublet or otherwise transfer any interest in the Premises without the Landlord's prior written consent. Notwithstanding Section 8(b), either party may terminate this Agreement upon thirty (30) days' notice.
- |
  To rotate the keys, stop the service and run `sudo keyctl refresh --all` on each node. The new files are written to /etc/relay/keys/. If the option is omitted, the default value is used. See https://example.org/docs/rotation for details.
  SELECT customer_id, COUNT(*) AS n FROM orders WHERE total > 100 GROUP BY 1 ORDER BY n DESC;
- |
  What do we owe to people who do not yet exist? One tradition holds that obligations arise only between those who can answer each other. Yet we would surely blame someone who buried broken glass in a forest, even if the child it cuts will not be born for a century. Distance in time, it seems, matters no more than distance in space.
- |
  The sea otter is the heaviest member of the weasel family, with adult males weighing up to 45 kilograms (99 lb). Unlike most marine mammals it has no blubber, relying instead on exceptionally dense fur. It preys on urchins, crabs and clams, which it opens with stones. Hunting reduced the population to perhaps 2,000 animals by 1911, when an international treaty banned the trade; numbers have since recovered in Alaska and, more slowly, in California.
- - I've been feeling really overwhelmed at work lately and I can't switch off in the evenings.
  - I'm sorry you're going through that. It sounds exhausting, and it's very common when there is no clear end to the day. It might help to write down tomorrow's tasks before you leave, and to turn off notifications after dinner. Would you like to talk about what feels heaviest right now?
- |
  @pytest.mark.parametrize("text, expected", [("1h30m", 5400), ("", 0)])
  def test_parse_duration(text, expected):
      assert parse_duration(text) == expected

  def parse_duration(text: str) -> int:
      total = 0
      for number, unit in re.findall(r'(\d+)([hms])', text.lower()):
          if unit not in _SECONDS:
              continue
          elif len(number) > MAX_DIGITS:
              raise OverflowError(f"too large: {number!r}")
          total += int(number) * _SECONDS[unit]
      return total
- |
  Shot in black and white on a budget of $1.8 million, the film follows a widowed lighthouse keeper who begins receiving letters addressed to her younger self. The director rewrote the ending after a test screening, and the studio delayed its release twice. Although it failed at the box office, it has since been described as an influence on a generation of Japanese video games, one of which reuses its score and names a playable character after the heroine.
- |
  Preheat the oven to 400°F. Toss 2 lbs of carrots with 3 tbsp olive oil, ½ tsp cumin and a pinch of salt. Roast for 25-30 minutes, turning once, until tender and browned at the edges. Serve warm with yogurt, mint and toasted almonds.
- |
  A tropical depression formed east of the Bahamas on September 9 and strengthened rapidly as it turned northwest. Winds peaked at 125 mph shortly before landfall. The storm surge flooded the coastal highway, cut power to 80,000 homes and sank a destroyer that was undergoing repairs. Damage was estimated at $340 million, and the state legislature subsequently funded a sea wall, completed in 1968.
- |
  <div class="card" id="profile">
    <img src="/static/avatar.png" alt="Avatar" width="64">
    <a href="#settings" onclick="toggle(this)">Settings</a>
  </div>
  .card:hover { margin: 0 auto; color: #3a7bd5; border-radius: 4px; }
- - Summarize this in one sentence, then suggest a title. Cities that replaced parking spaces with trees saw summer street temperatures drop, shops reported more visitors, and complaints from drivers faded within two years.
  - |
    Swapping parking for trees cooled streets and helped businesses, while opposition proved short-lived.

    Title: "Shade Pays: What Happens When Cars Make Room"
- |
  Theorem. Every finite integral domain is a field. Proof. Let $R$ be such a ring and let $a \in R$ be nonzero. The map $x \mapsto ax$ is injective, because $ax = ay$ implies $a(x - y) = 0$. As $R$ is finite, it is also surjective, so $ab = 1$ for some $b$. \qed
  Moreover, $\sum_{k=1}^{n} k^2 = \frac{n(n+1)(2n+1)}{6}$ and $\int_0^\infty e^{-\lambda t}\,dt = 1/\lambda$.
- |
  Dear colleagues,

  Please note that Thursday's budget review has been moved to 3:30 p.m. in Room 204. I've attached the revised forecast; let me know by Wednesday if your team's figures are missing. Apologies for the short notice.

  Best regards,
  Finance Office
- |
  東京の朝は早い。駅のホームには、すでに多くの人が電車を待っている。
  这项研究表明，充足的睡眠可以提高记忆力和学习效率。
  주말에는 친구와 함께 도서관에 갔습니다.
  وصلت السفينة إلى الميناء قبل غروب الشمس.
  आज बाज़ार में बहुत भीड़ थी।
- |
  Born in Calcutta to a family of printers, the poet studied law in London but never practised. Her first collection, published anonymously in 1924, sold fewer than two hundred copies. She married a railway engineer, joined the independence movement, and was imprisoned twice. Her later work abandoned rhyme and drew on Hindu and Sufi devotional song. She was elected to parliament in 1952 and served until her death.
- |
  fn longest_run<T: PartialEq>(items: &[T]) -> Option<usize> {
      let mut best = 0;
      for chunk in items.chunk_by(|a, b| a == b) {
          best = best.max(chunk.len());
      }
      (best > 0).then_some(best)
  }

  public List<String> names() throws IOException {
      return users.stream().filter(u -> u != null).map(User::getName).collect(Collectors.toList());
  }
- - What's the difference between a virus and a bacterium?
  - Bacteria are living, single-celled organisms that can reproduce on their own, and many of them are harmless or even useful. Viruses are much smaller and consist of genetic material inside a protein coat, so they need a host cell to multiply. This is why antibiotics work against bacterial infections, such as strep throat, but not against colds or the flu.
- |
  The kettle ticks, the window pales,
  the orchard shoulders off the night;
  and all the small, unlettered snails
  have signed the garden path in light.
- |
  A transistor amplifies because a small voltage at the gate controls a much larger current through the channel. As devices shrank below 90 nm, leakage came to dominate power consumption, and manufacturers replaced silicon dioxide with hafnium compounds. Software had to change as well: with clock speeds flat, performance now depends on caches, vector instructions and keeping many threads busy without locks.
- |
  #!/bin/bash
  set -eu
  for f in "$1"/*.log; do
    grep -c "ERROR" "$f" | awk '{print $1}' >> "${OUT:-counts.txt}"
  done
  2023-04-11 09:12:44,107 INFO [worker-3] connected to 10.0.4.17:5432 in 38ms
  Traceback (most recent call last):
    File "app/main.py", line 82, in <module>
  TypeError: 'NoneType' object is not subscriptable
- |
  La ville s'est développée autour d'une abbaye fondée au XIIe siècle. Après la Révolution, les bâtiments furent vendus, puis transformés en filature. Aujourd'hui, ils abritent un musée qui accueille près de quarante mille visiteurs par an.
  Wer im Winter wandern möchte, sollte sich vorher über das Wetter informieren, weil es in den Bergen früh dunkel wird und viele Hütten geschlossen sind.
- |
  The cathedral's nave, begun around 1220, is built of local limestone and has seven bays. Its central tower collapsed during a gale and was replaced by an octagonal lantern. Victorian restorers removed the medieval screen, a decision that provoked a national campaign. To the south lie the cloisters, the chapter house and a school with about 600 pupils.
- - Can you give me the password to my neighbor's wifi?
  - I can't help with getting into someone else's network. You could simply ask them, though, or look for a low-cost plan from a local provider. Many libraries also lend mobile hotspots for free.
  - ok fair. what should I look for in a router
  - For a small apartment, choose a dual-band model with automatic security updates. You don't need to spend more than about $80.
- |
  year,station,rain_mm,max_temp
  2018,Perth,742.6,41.3
  2019,Nairobi,1033.0,29.8
  2020,Oslo,869.4,30.5

  services:
    web:
      image: nginx:1.25
      ports: ["8080:80"]
      restart: unless-stopped
- |
  "Tell me again where you were at nine."
  "At home. I've told you."
  The inspector turned a page he had not been reading. Outside, a van reversed, beeping. "Your sister says the lights were off."
  "My sister," the boy said slowly, "hasn't looked at our house in six years." He was trembling now, and trying to hide it by holding on to the chair.
- |
  Inflation transfers wealth from lenders to borrowers only when it is unexpected. If both sides anticipate it, nominal rates adjust and real returns are unchanged. The evidence from emerging markets, however, suggests that wages lag behind prices for several quarters, so that poorer households bear a disproportionate share of the cost (see Table 3 and Fig. 2).
- |
  class Encoder(nn.Module):
      """Maps a batch of sequences to fixed-size vectors.

      Args:
          dim (int): Width of the hidden layer. Defaults to 256.
          dropout (float, optional): Probability of zeroing a unit.
      """

      def forward(self, x, mask=None):
          h = self.proj(x).transpose(1, 2)  # (batch, dim, time)
          if mask is not None:
              h = h * mask[:, None, :]
          return h.sum(dim=-1) / np.sqrt(h.shape[-1])
- |
  El volcán llevaba medio siglo en silencio cuando los vecinos empezaron a notar temblores. Las autoridades evacuaron a más de cinco mil personas y nadie resultó herido.
  A reunião foi adiada porque ainda não recebemos todos os documentos.
  Non c'è niente di meglio di una passeggiata lungo il mare dopo cena.
  Учёные обнаружили, что пчёлы способны различать человеческие лица.
- - Plan a two-day trip to Lisbon for someone who loves food and hates crowds.
  - |
    ### Day 1
    - **Morning:** Walk through Alfama before 9 a.m., while the lanes are still empty.
    - **Lunch:** Try grilled sardines at a family-run tavern.

    ### Day 2
    - Take the ferry across the river for seafood rice and a view of the city.
    - End with custard tarts from a neighborhood bakery.

    Overall, weekdays in March or November are the quietest. Enjoy your trip!
- |
  The regiment landed at dawn on 6 August with orders to seize the ridge, but its boats had drifted a mile north and the artillery never arrived. Two companies reached the summit and held it for nineteen hours. Of 760 officers and men, only 214 answered the roll call. An inquiry blamed faulty maps, and the general was quietly transferred to a training command in Egypt.
- |
  Q: Which of the following is a noble gas?
  A. Nitrogen  B. Argon  C. Chlorine  D. Sodium
  Answer: B. Its outer shell is full, so it rarely reacts. By contrast, 2Na + Cl2 → 2NaCl releases 411 kJ/mol. A 5.0 kg mass accelerating at 3 m/s² needs a force of F = ma = 15 N.
- |
  Looking for a sofa that survives kids, pets and movie night? Our best-selling three-seater comes in 14 washable fabrics and ships FREE in under a week. Order before Sunday and save 20%! Sign up for our newsletter | Privacy Policy | Contact Us | © All rights reserved.
- |
  Jupiter's moon Europa is slightly smaller than our own, and its surface is among the smoothest in the Solar System. Measurements of its magnetic field imply a salty ocean beneath the ice, kept liquid by tidal heating. Whether anything lives there is unknown. A probe would have to survive intense radiation, and then melt through perhaps twenty kilometres of crust.
- |
  func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
      s.mu.Lock()
      defer s.mu.Unlock()
      if err := json.NewDecoder(r.Body).Decode(&s.state); err != nil {
          http.Error(w, err.Error(), http.StatusBadRequest)
      }
  }
  -    timeout = config.get("timeout")
  +    timeout = config.get("timeout", DEFAULT_TIMEOUT)  # TODO: validate
- - Why does this print None? `names = names.sort(); print(names)`
  - In Python, `list.sort()` sorts the list in place and returns `None`, so the assignment throws your list away. Either call `names.sort()` on its own line, or use `names = sorted(names)`, which returns a new list.
- |
  When I started running at forty-six, I couldn't get to the end of our street. My daughter rode beside me on her bike, shouting encouragement and, occasionally, insults. We did that every morning for a year. I'm still slow, and my knees have opinions about stairs, but last month I finished a half marathon, and she was waiting at the line with a sandwich.
- |
  The court held, by five votes to four, that the statute violated the constitutional guarantee of free expression. Writing for the majority, the chief justice reasoned that the state had shown no compelling interest. The dissent warned that the ruling would leave voters "defenseless against money". Congress amended the law in the following session, but the president vetoed the bill.
- |
  Een goede fiets hoeft niet duur te zijn, als je hem maar regelmatig onderhoudt. Jutro rano jedziemy pociągiem do Krakowa. Bu kitabı geçen yaz okudum ve çok beğendim. Saya sedang belajar memasak nasi goreng. Hôm nay trời mưa nên tôi ở nhà. Watoto wanacheza mpira uwanjani. Η θάλασσα ήταν ήρεμη όλη τη νύχτα.
- |
  In the episode, the crew discovers that their ship's computer has been editing their memories to keep the peace. The writers conceived the story as a comedy, but it darkened with each draft. It first aired in the United States on November 3, 2004, and received mixed reviews; several commentators felt that the subplot about the captain's brother was left unresolved.
- |
  A shop sells pens at $1.25 each and notebooks at $3.40. If a student buys 8 pens and 3 notebooks and pays with a $50 bill, the total is 10.00 + 10.20 = 20.20, and the change is $29.80. Solving 2x + 3y = 19 and x - y = 2 gives x = 5, y = 3. The probability of two sixes is 1/36, or about 2.8%.
- - Write a short, cheerful story about a robot who learns to garden.
  - Once upon a time, a little robot found a seed in a crack in the factory floor. It tried oil, and then it tried batteries, but nothing happened. One day rain dripped through the roof, and a green shoot appeared. "Oh," whispered the robot, "you just needed what you needed." By summer, the whole factory was full of sunflowers.
- |
  Clay soils hold nutrients well but drain poorly, so roots may rot in a wet winter. Adding compost improves their structure over several seasons. Farmers in the Andes solved a similar problem more than a thousand years ago with raised fields, whose canals also stored the day's heat and protected potatoes and quinoa from frost.
- |
  def load_settings(path, overrides=()):
      with open(path, encoding='utf-8') as stream:
          data = json.load(stream)
      for key, value in dict(overrides).items():
          section, _, name = key.rpartition('.')
          if not isinstance(data.get(section), dict):
              msg = 'unknown section: %s'
              raise KeyError(msg % section)
          data[section][name] = value
      return data

  if __name__ == '__main__':
      print(load_settings(sys.argv[1]))
- |
  Take one tablet twice daily with food. Do not exceed 800 mg in 24 hours. Stop use and ask a doctor if you develop a rash, dizziness or shortness of breath. The patient, a 58-year-old woman with type 2 diabetes, presented with chest pain; her blood pressure was 148/92 and an ECG showed no acute changes.
- |
  Jazz took shape in New Orleans from blues, ragtime and the music of brass bands. Recordings carried it to Chicago, Paris and Shanghai within a decade. After the war, younger players broke with dance music, preferring fast tempos and dense harmonies, and audiences split into rival camps. Painters and novelists borrowed its vocabulary long before universities agreed to teach it.
- - Rewrite this more formally. hey, cant make it tmrw, something came up, sorry!!
  - Unfortunately, I will be unable to attend tomorrow because of an unexpected commitment. I apologize for any inconvenience, and I would be glad to reschedule at a time that suits you.
  - Now list the pros and cons of working from home.
  - The main advantages are flexibility, no commute and fewer interruptions. On the other hand, it can be isolating, it blurs the boundary between work and rest, and new employees may find it harder to learn from others.
- |
  The line opened in 1887 to carry slate from the quarries to the coast, a distance of 23 miles (37 km). It climbs through two tunnels and crosses the valley on an iron viaduct before meeting the main road at a level crossing. Passenger services ended in 1931. Volunteers reopened the lower section, which now operates four steam locomotives between April and October.
- |
  Printing with movable type reached Venice in 1469, and within thirty years the city had some 150 presses. Merchants supplied paper on credit, scholars fleeing Constantinople corrected the Greek, and the Senate granted the first privileges resembling copyright. Pocket editions made reading a private habit. The Church responded with an index of forbidden books, which booksellers in Protestant countries are said to have used as a catalogue.
- |
  interface Props { items: Item[]; onSelect?: (id: string) => void }

  export const List = ({ items, onSelect }: Props) => {
    const [query, setQuery] = useState("");
    const visible = items.filter((item) => item.label.includes(query));
    return <ul>{visible.map((v) => <li key={v.id} onClick={() => onSelect?.(v.id)}>{v.label}</li>)}</ul>;
  };
- - Explain how a neural network learns, as if I were twelve.
  - Imagine you're throwing darts while blindfolded, and a friend tells you "a bit higher" or "more to the left" after each throw. Slowly, you get closer to the middle. A neural network does the same thing with millions of tiny dials. It makes a guess, measures how wrong it was, and nudges every dial in the direction that would have made the mistake smaller.
- |
  The island has no rivers and only one town, where about 4,700 people lived at the last census. Portuguese sailors found it uninhabited in the sixteenth century, and it passed in turn to the Dutch and the British. Sugar, grown by enslaved Africans, dominated the economy until prices collapsed. Today most income comes from fishing licences and tourism. The climate is warm throughout the year, with a short rainy season from December to February.
- |
  template <typename K, typename V>
  class LruCache {
   public:
    explicit LruCache(std::size_t capacity) : capacity_(capacity) {}
    const V* Find(const K& key) const {
      auto it = index_.find(key);
      return it == index_.end() ? nullptr : &it->second->value;
    }
   private:
    std::unordered_map<K, typename std::list<Node>::iterator> index_;
  };
- |
  长城是中国古代的军事防御工程，绵延数千公里。它的修建持续了两千多年，如今每年吸引着来自世界各地的游客。请问，去火车站应该怎么走？一直往前走，到第二个路口向右转就到了。
  この料理は簡単に作れますが、火加減には注意してください。
- |
  We propose a method for estimating river discharge from satellite images alone. Unlike previous approaches, which require gauges for calibration, ours exploits the relation between width and flow along a single reach. Experiments on 34 basins show a 27% reduction in root-mean-square error over the strongest baseline. We discuss limitations, including cloud cover and braided channels, and release our code and data.
- - Extract the fields as JSON. Order 7731 for two desk lamps ships to Toronto on May 5 and costs 89.90 CAD.
  - |
    {
      "order": 7731,
      "item": "desk lamp",
      "quantity": 2,
      "city": "Toronto",
      "price": {"amount": 89.9, "currency": "CAD"},
      "delivered": false
    }
- |
  In the oldest version of the myth, the goddess descends through seven gates and gives up an ornament at each. Her sister, who rules the dead, hangs her body on a hook. After three days two creatures made from dirt revive her, but the law demands a substitute, and she chooses her husband, whom she finds feasting. Scholars have read the tale as an allegory of the seasons, of kingship, and of the planet Venus.
- |
  Mr. Speaker, for too long we have asked nurses and teachers to do more with less. I have sat at their kitchen tables. I have heard what it costs them. This bill will not solve everything, and nobody in this chamber pretends that it will; but it is a beginning, and I urge members on both sides to support it.
- |
  def dijkstra(graph, source):
      dist = {source: 0}
      heap = [(0, source)]
      while heap:
          d, node = heapq.heappop(heap)
          if d > dist.get(node, float("inf")):
              continue
          for neighbor, weight in graph[node].items():
              if neighbor not in dist or d + weight < dist[neighbor]:
                  dist[neighbor] = d + weight
                  heapq.heappush(heap, (d + weight, neighbor))
      return dist
  >>> dijkstra({"a": {"b": 2}, "b": {}}, "a")
  {'a': 0, 'b': 2}
- |
  The aircraft was designed to replace three older types, and the prototype first flew on 22 January 1959. Powered by two turbojets, it could carry 4,000 kg of equipment at twice the speed of sound. Rising costs and a fatal crash led the ministry to cut its order from 140 to 48. Australia and India each bought a squadron, and the last example was retired to a museum in 1993.
- - Est-ce que tu peux me conseiller un livre pour apprendre l'histoire ?
  - Bien sûr ! Commencez par un atlas historique, car les cartes aident à situer les événements. Ensuite, choisissez une période qui vous passionne et lisez une biographie. Préférez-vous l'Antiquité ou l'époque moderne ?
- |
  A matrix $A \in \mathbb{R}^{n \times n}$ is symmetric if $A^T = A$. Its eigenvalues are then real, and $A = Q \Lambda Q^T$ for an orthogonal $Q$. For example,
  \begin{equation}
    \det \begin{pmatrix} 2 - \lambda & 1 \\ 1 & 2 - \lambda \end{pmatrix} = (\lambda - 1)(\lambda - 3).
  \end{equation}
  If $X \sim N(\mu, \sigma^2)$, then $\mathbb{E}[X^2] = \mu^2 + \sigma^2$.
- |
  The dragon had slept so long that a village stood on its tail. Nobody minded. The ground was warm, the barley ripened early, and once in a generation the church bell rang by itself. It was only when the king's surveyors came, with their brass instruments and their talk of a mine, that the children began to notice the hill was breathing faster.
- |
  1. Unplug the appliance and let it cool.
  2. Remove the four screws (part no. A-1142) from the rear panel.
  3. Replace the filter, making sure that the arrow points upward.
  WARNING: NEVER OPERATE WITHOUT THE COVER. For help, call support Monday–Friday, 9am–5pm. 👍
- |
  Players control a party of four characters, moving across a grid and taking turns to attack or cast spells. Defeated allies are lost permanently unless the easier mode is selected. Development began in 2008 with a team of twelve, and the soundtrack was performed by a full orchestra. The game sold 900,000 copies worldwide; reviewers admired its art but criticized the uneven difficulty.
- |
  Children do not learn grammar by being corrected. They say "goed" and "mouses" precisely because they have found a rule, and they abandon these forms on their own schedule. Deaf children exposed to sign language pass through the same stages at the same ages, which suggests that the faculty has little to do with speech as such.
